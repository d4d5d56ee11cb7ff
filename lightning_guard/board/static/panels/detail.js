// One finding in full: what, when, the code, the bad value's path, the evidence and the fix.

import { code, emptyState, html } from "../dom.js";
import { CHECKS, headline, isAlarm, place, prose, stepOf, tone } from "../findings.js";
import { count, number, visible, whole } from "../format.js";
import { longList } from "../long_list.js";

export function drawDetail(finding, repeats) {
  if (!finding) {
    const advice = "A NaN, a wrong gradient or a leak would show here, with its line and its fix.";
    return emptyState("No findings", advice);
  }
  const badge = html("span", { class: `badge ${tone(finding)}` }, finding.severity);
  return [
    html("header", {}, html("h3", {}, headline(finding)), badge, when(finding, repeats)),
    html("p", { class: "summary" }, prose(finding.summary)),
    finding.hint && html("p", { class: "fix" }, html("strong", {}, "Fix"), prose(finding.hint)),
    source(finding),
    facts(finding),
  ];
}

function when(finding, repeats) {
  const { phase, epoch, batch_idx, rank, stage } = finding;
  const named = (counters) =>
    Object.entries(counters).map(([name, value]) => value != null && `${name} ${value}`);
  const parts = [...named({ epoch, batch: batch_idx }), stepOf(finding), ...named({ rank, stage })];
  const again = repeats > 1 && `seen ${count(repeats, "time")}`;
  const text = [phase, ...parts, again].filter(Boolean).join(" · ");
  return html("span", { class: "when", title: finding.time }, text);
}

function source({ file, line, op, module, evidence }) {
  const owner = module == null ? null : module ? `module ${module}` : "the model's own code";
  const labels = [[op, owner].filter(Boolean).join(" in "), file && `${file}:${line ?? "?"}`];
  if (!labels.some(Boolean)) return null;
  const lines = dedent(evidence.source?.lines ?? []).map((text, index) => {
    const at = evidence.source.first_line + index;
    const content = [html("span", { class: "number" }, at), visible(text)];
    return html("div", { class: at === line && "culprit" }, content);
  });
  return html(
    "div",
    { class: "source" },
    html("header", {}, labels.filter(Boolean).map((label) => html("span", {}, visible(label)))),
    lines.length > 0 && html("pre", { tabindex: 0 }, lines),
  );
}

function dedent(lines) {
  const spaced = lines.map((line) => line.replaceAll("\t", "    ").trimEnd());
  const indent = Math.min(...spaced.filter(Boolean).map((line) => line.search(/\S/)));
  return spaced.map((line) => line.slice(indent));
}

function facts(finding) {
  const { samples, evidence, check, cause } = finding;
  const silence = evidence.silence ?? `${CHECKS[check]?.callback}(ignore=["${cause}"])`;
  const told = Object.entries(evidence.facts ?? {});
  const isTold = (text) => told.some(([, sentence]) => String(sentence).includes(text));
  const all = (label, items, most) => longList(`${finding.time} ${label}`, items, most);
  const several = (items, one, more = `${one}s`) =>
    [`${items.length > 1 ? more : one} `, all(one, items.map(visible), 12)];
  const { dataset_indices: indices, parameters } = evidence;
  // The report's own sentence on the rows says more, unless it had to cut their list short.
  const hasRows = evidence.facts?.Rows && !/ and \d+ more/.test(evidence.facts.Rows);
  const ownRows = [
    ["Path", evidence.path?.length && path(evidence.path, evidence.reached)],
    ["Samples", samples?.length && [several(samples, "At position"), " in the batch"]],
    ["Rows", indices?.length && !hasRows && several(indices, "Dataset index", "Dataset indices")],
    ["Parameters", parameters?.length > 1 && all("names", parameters.map(visible).map(code), 4)],
  ].filter(([, content]) => content);
  const rows = [
    ...ownRows,
    ...told
      .filter(([label]) => !ownRows.some(([own]) => own === label))
      .map(([label, sentence]) => [
        label === "Forecast" ? `Forecast at ${stepOf(finding)}` : visible(label),
        prose(sentence),
      ]),
    ["Bundle", evidence.bundle && !isTold(evidence.bundle) && code(visible(evidence.bundle))],
    ["Measured", evidence.table?.length && table(evidence.table)],
    ["Silence", isAlarm(finding) && code(visible(silence))],
  ].filter(([, content]) => content);
  const entries = rows.map(([label, content]) => [html("dt", {}, label), html("dd", {}, content)]);
  return html("dl", { class: "facts" }, entries);
}

function path(hops, reached) {
  const items = hops.map((hop, index) => {
    const line = hop.file && hop.file === hops[index - 1]?.file ? `line ${hop.line}` : place(hop);
    const where = [hop.module, line, hop.stage !== "forward" && hop.stage].filter(Boolean);
    return html(
      "li",
      { class: index === 0 && "origin", title: hop.file && `${hop.file}:${hop.line}` },
      html("strong", {}, visible(hop.op ?? hop.stage ?? "?")),
      html("span", {}, visible(where.join(" · "))),
    );
  });
  const end = reached && html("li", { class: "end" }, html("strong", {}, visible(reached)));
  return html("ol", { class: "path" }, items, end || null);
}

function table(rows) {
  const columns = [...new Set(rows.flatMap(Object.keys))];
  const cell = (value) => {
    if (typeof value !== "number") return html("td", {}, visible(value ?? "–"));
    return html("td", { title: value }, Number.isSafeInteger(value) ? whole(value) : number(value));
  };
  const title = (name) => name.replace(/_mb$/, " (MB)").replaceAll("_", " ");
  const head = html("tr", {}, columns.map((name) => html("th", {}, title(name))));
  const line = (row) => html("tr", {}, columns.map((name) => cell(row[name])));
  const scroller = { class: "table", tabindex: 0, role: "group", "aria-label": "Measured" };
  return html("div", scroller, html("table", {}, head, rows.map(line)));
}

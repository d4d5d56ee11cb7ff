// The Guard tab: lays out the panels, and keeps them fed with the chosen run.

import { get } from "./api.js";
import { code, emptyState, html, replace } from "./dom.js";
import { gravest, identify } from "./findings.js";
import { Panel, card } from "./panel.js";
import { drawClipping } from "./panels/clipping.js";
import { drawDetail } from "./panels/detail.js";
import { drawGradient, findingToChart } from "./panels/gradient.js";
import { drawHeatMap } from "./panels/heat_map.js";
import { drawList, markChosen } from "./panels/list.js";
import { drawMemory } from "./panels/memory.js";
import { drawStatus } from "./panels/status.js";
import { drawTimeline, stepRange } from "./panels/timeline.js";
import { followTheme } from "./theme.js";
import { tooltip } from "./tooltip.js";

const REFRESH_MILLISECONDS = 3000;

const state = { names: null, data: null, layers: null, chosen: null, shown: null, requests: 0 };
const panels = {
  status: new Panel("status", (_, ...data) => drawStatus(...data, reveal)),
  timeline: new Panel("timeline", (...data) => marked(drawTimeline(...data, reveal))),
  list: new Panel("list", (_, findings) => marked(drawList(findings, choose))),
  detail: new Panel("detail", (_, ...data) => drawDetail(...data)),
  heatMap: new Panel("heat-map", drawHeatMap),
  clipping: new Panel("clipping", drawClipping),
  gradient: new Panel("gradient", drawGradient),
  memory: new Panel("memory", drawMemory),
};
const runs = html("select", { id: "runs", onchange: changeRun });
const earlier = html("input", { type: "checkbox", onchange: show });
const earlierLabel = html("label", { id: "earlier" }, earlier, "Include earlier runs");
const filter = html("input", {
  type: "search",
  placeholder: "Filter layers",
  "aria-label": "Filter layers",
  oninput: show,
});
const problem = html("p", { id: "problem", role: "alert", hidden: "" });
const welcome = html("div", { id: "welcome", class: "card", hidden: "" }, noRuns());
const page = html("main", { hidden: "" }, layout());

export function render() {
  followTheme();
  const href = new URL("style.css", import.meta.url);
  document.head.append(html("link", { rel: "stylesheet", href, onload: poll }));
  document.body.append(problem, welcome, page, tooltip);
}

function layout() {
  const { status, timeline, list, detail, heatMap, clipping, gradient, memory } = panels;
  const row = (kind, ...parts) => html("div", { class: kind }, parts);
  return [
    row("top", status.element, html("label", { class: "run" }, "Run", runs)),
    card("Findings", earlierLabel, timeline.element, row("browser", list.element, detail.element)),
    card("Gradient norms", filter, row("norms", heatMap.element, clipping.element)),
    row(
      "pair",
      card("Gradient mean", null, gradient.element),
      card("Memory", null, memory.element),
    ),
  ];
}

function noRuns() {
  return emptyState(
    "No guarded run in this log directory yet",
    ["Train with ", code("Trainer(callbacks=[Guard()])"), " and a ", code("TensorBoardLogger")],
    ", which is Lightning's default. This page fills in by itself once the run starts.",
  );
}

async function poll() {
  const isWatched = !document.hidden && window.innerHeight > 0;
  if (isWatched) await refresh();
  setTimeout(poll, isWatched ? REFRESH_MILLISECONDS : REFRESH_MILLISECONDS / 10);
}

async function refresh() {
  const request = ++state.requests;
  try {
    listRuns(await get("runs"));
    const run = runs.value;
    const [data, layers] = run ? await Promise.all([get("run", run), get("layers", run)]) : [];
    if (request !== state.requests) return; // another run was chosen meanwhile
    Object.assign(state, { data, layers });
    problem.hidden = true;
    show();
  } catch (error) {
    if (request !== state.requests) return;
    replace(problem, error.message);
    problem.hidden = false;
  }
}

function listRuns(names) {
  if (names === state.names) return;
  const current = runs.value;
  replace(runs, names.map((name) => html("option", { value: name }, name)));
  if (names.includes(current)) runs.value = current;
  state.names = names;
  page.hidden = !names.length;
  welcome.hidden = !page.hidden;
}

function changeRun() {
  Object.assign(state, { data: null, chosen: null });
  show();
  refresh();
}

function show() {
  const { data, layers } = state;
  page.classList.toggle("waiting", !data); // never one run's verdict under another's name
  if (!data) return;
  const findings = data.findings.filter((finding) => earlier.checked || !finding.earlier);
  const chosen = findings.find((each) => identify(each) === state.chosen) ?? gravest(findings);
  state.shown = chosen;
  earlierLabel.hidden = !data.findings.some((finding) => finding.earlier);
  filter.hidden = !layers;
  page.classList.toggle("no-findings", !findings.length);

  panels.status.show(data, layers && { earlier: layers.earlier, last_step: layers.last_step });
  panels.timeline.show(findings, stepRange(findings, data, layers));
  panels.list.show(findings);
  panels.detail.show(chosen, data.anomaly?.repeats?.[chosen?.time]);
  panels.heatMap.show(layers, filter.value);
  panels.clipping.show(data.scalars);
  panels.gradient.show(findingToChart(data.findings, chosen));
  panels.memory.show(data.memory);
  marked(page);
}

// Marking in place, rather than drawing again, keeps the keyboard's focus and the list's scroll.
function marked(element) {
  if (element) markChosen(element, state.shown);
  return element;
}

function choose(finding) {
  state.chosen = identify(finding);
  show();
}

function reveal(finding) {
  choose(finding);
  panels.list.element.querySelector("[aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
}

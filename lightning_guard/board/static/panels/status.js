// The verdict on the latest run, and one tile for each part of the guard.

import { code, html } from "../dom.js";
import { CHECKS, gravest, headline, icon, isAlarm, place, prose, tone } from "../findings.js";
import { bytes, count, number, toNumber, visible, whole } from "../format.js";
import { totals } from "./memory.js";

export function drawStatus(data, layers, choose) {
  const findings = data.findings.filter((finding) => !finding.earlier);
  const [scalars, memory, anomaly, map] = [data.scalars, data.memory, data.anomaly, layers].map(
    (record) => (record?.earlier ? null : record),
  );
  const lastLogged = scalars?.series.gradient_norm_max?.at(-1)?.[0];
  const lastStep = Math.max(map?.last_step ?? -1, lastLogged ?? -1);
  const total = memory && totals(memory).at(-1);
  const trend = memory?.forecast ? "growing" : "no leak found";
  const skipped = anomaly?.skipped_batches;
  // What a check's tile says when it has found nothing, and besides a finding.
  const remarks = {
    anomaly: [
      lastStep >= 0 && `None up to step ${whole(lastStep)}`,
      skipped > 0 && `${count(skipped, "batch", "batches")} skipped`,
    ],
    memory: [total > 0 && `${bytes(total)}, ${trend}`],
  };
  const tiles = Object.entries(CHECKS).map(([check, { title }]) => {
    const own = findings.filter((finding) => finding.check === check);
    const [calm, extra] = remarks[check] ?? [];
    return checkTile(title, own, calm, extra, choose);
  });
  tiles.splice(2, 0, clippingTile(scalars));
  const isBlank = tiles.every((element) => element.classList.contains("idle"));
  return [verdict(findings, data.began, isBlank), html("div", { class: "tiles" }, tiles)];
}

function verdict(findings, began, isBlank) {
  const alarms = findings.filter(isAlarm);
  const worst = gravest(alarms);
  const errors = alarms.filter((finding) => finding.severity === "error").length;
  const counts = [[errors, "error"], [alarms.length - errors, "warning"]]
    .filter(([amount]) => amount)
    .map(([amount, noun]) => count(amount, noun));
  const gaps = new Set(findings.filter(isGap).map((finding) => finding.check)).size;
  let [state, title] = ["ok", "No problems found"];
  if (worst) [state, title] = [tone(worst), counts.join(" and ")];
  else if (gaps) [state, title] = ["note", `${title}, but ${count(gaps, "check")} could not run`];
  else if (isBlank) [state, title] = ["idle", "No results yet"];
  const start = new Date(began).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return html(
    "div",
    { class: "verdict" },
    icon(state),
    html("h1", {}, title),
    html("p", {}, worst ? prose(worst.summary) : `This run began on ${start}.`),
  );
}

function checkTile(name, findings, calm, extra, choose) {
  const alarms = findings.filter(isAlarm);
  const shown = gravest(alarms) ?? findings.find(isGap) ?? (calm ? null : findings.at(-1));
  if (!shown) return tile(name, calm ? "ok" : "idle", calm || "No data");
  const more = alarms.length > 1 && `${whole(alarms.length - 1)} more`;
  const what = [headline(shown), more, extra].filter(Boolean).join(" · ");
  const where = place(shown) ?? shown.evidence.holder;
  return tile(name, tone(shown), [what, where && code(visible(where))], () => choose(shown));
}

function clippingTile(scalars) {
  const shares = scalars?.series.clipped_fraction;
  const isMeasured = scalars?.series.norm_before?.length > 0;
  if (!shares?.length) return tile("Clipping", "idle", isMeasured ? "Off" : "No data");
  const clipped = shares.filter(([, share]) => toNumber(share) > 0).length / shares.length;
  return tile("Clipping", "ok", `Acted on ${number(100 * clipped, 2)}% of logged steps`);
}

function tile(name, state, content, onclick) {
  const parts = [icon(state), html("strong", {}, name), html("span", {}, content)];
  return html(onclick ? "button" : "div", { class: `tile ${state}`, onclick }, parts);
}

function isGap(finding) {
  return finding.cause === "not_checked";
}

// The verdict on the latest run, and one tile for each part of the guard.

import { html } from "../dom.js";
import { CHECKS, gravest, headline, icon, isAlarm, place, tone } from "../findings.js";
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
  const tileOf = (check, calm, extra) => {
    const own = findings.filter((finding) => finding.check === check);
    return checkTile(CHECKS[check], own, calm, extra, choose);
  };
  const tiles = [
    tileOf(
      "anomaly",
      lastStep >= 0 && `None up to step ${whole(lastStep)}`,
      skipped > 0 && `${count(skipped, "batch", "batches")} skipped`,
    ),
    tileOf("gradient"),
    clippingTile(scalars),
    tileOf("memory", total > 0 && `${bytes(total)}, ${trend}`),
  ];
  return [verdict(findings, data.began), html("div", { class: "tiles" }, tiles)];
}

function verdict(findings, began) {
  const alarms = findings.filter(isAlarm);
  const worst = gravest(alarms);
  const errors = alarms.filter((finding) => finding.severity === "error").length;
  const counts = [[errors, "error"], [alarms.length - errors, "warning"]]
    .filter(([amount]) => amount)
    .map(([amount, noun]) => count(amount, noun));
  const gaps = new Set(findings.filter(isGap).map((finding) => finding.check)).size;
  const calm = `No problems found${gaps ? `, but ${count(gaps, "check")} could not run` : ""}`;
  const start = new Date(began).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return html(
    "div",
    { class: "verdict" },
    icon(worst ? tone(worst) : gaps ? "note" : "ok"),
    html("h1", {}, worst ? counts.join(" and ") : calm),
    html("p", {}, worst ? visible(worst.summary) : `This run began on ${start}.`),
  );
}

function checkTile(name, findings, calm, extra, choose) {
  const alarms = findings.filter(isAlarm);
  const shown = gravest(alarms) ?? findings.find(isGap) ?? (calm ? null : findings.at(-1));
  if (!shown) return tile(name, calm ? "ok" : "idle", calm || "No data");
  const parts = [
    headline(shown),
    place(shown) && visible(place(shown)),
    alarms.length > 1 && `${whole(alarms.length - 1)} more`,
    extra,
  ];
  return tile(name, tone(shown), parts.filter(Boolean).join(" · "), () => choose(shown));
}

function clippingTile(scalars) {
  const shares = scalars?.series.clipped_fraction?.map(([, share]) => toNumber(share)) ?? [];
  const finite = shares.filter(Number.isFinite);
  if (!finite.length) return tile("Clipping", "idle", "No data");
  const mean = finite.reduce((sum, share) => sum + share) / finite.length;
  return tile("Clipping", "ok", `${number(100 * mean, 2)}% of entries clipped on average`);
}

function tile(name, state, text, onclick) {
  const content = [icon(state), html("strong", {}, name), html("span", {}, text)];
  return html(onclick ? "button" : "div", { class: `tile ${state}`, onclick }, content);
}

function isGap(finding) {
  return finding.cause === "not_checked";
}

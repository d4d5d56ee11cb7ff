// The verdict that `run_verdict.py` has reached, and one tile for each part of the guard.

import { code, html } from "../dom.js";
import { CHECKS, gravest, headline, icon, isAlarm, place, prose, tone } from "../findings.js";
import { bytes, count, number, toNumber, visible, whole } from "../format.js";
import { totals } from "./memory.js";

export function drawStatus(data, layers, choose) {
  const { verdict } = data;
  const findings = data.findings.filter(
    (finding) => !finding.earlier && !verdict.withdrawn.includes(finding.time),
  );
  const [scalars, memory, anomaly, map] = [data.scalars, data.memory, data.anomaly, layers].map(
    (record) => (record?.earlier ? null : record),
  );
  const lastLogged = scalars?.series.gradient_norm_max?.at(-1)?.[0];
  const lastStep = Math.max(map?.last_step ?? -1, lastLogged ?? -1);
  const total = memory && totals(memory).at(-1);
  const skipped = anomaly?.skipped_batches;
  // What a check's tile says when it has passed, and besides a finding.
  const remarks = {
    anomaly: [
      lastStep >= 0 && `None up to step ${whole(lastStep)}`,
      skipped > 0 && `${count(skipped, "batch", "batches")} skipped`,
    ],
    memory: [total > 0 && `${bytes(total)}, no leak found`],
  };
  const tiles = Object.entries(CHECKS).map(([check, { title }]) => {
    const own = findings.filter((finding) => finding.check === check);
    return checkTile(title, verdict.checks[check], own, remarks[check] ?? [], choose);
  });
  tiles.push(clippingTile(scalars));
  return [header(verdict, findings), html("div", { class: "tiles" }, tiles)];
}

function header({ tone, title, course }, findings) {
  const worst = gravest(findings.filter(isAlarm));
  const lines = [
    worst && html("p", {}, prose(worst.summary)),
    html("p", { class: "course" }, visible(course.join(" "))),
  ];
  return html("div", { class: "verdict" }, icon(tone), html("h1", {}, title), html("div", {}, lines));
}

function checkTile(name, verdict, findings, [calm, extra], choose) {
  const alarms = findings.filter(isAlarm);
  const worst = gravest(alarms);
  if (worst) {
    const more = alarms.length > 1 && `${whole(alarms.length - 1)} more`;
    const what = [headline(worst), more, extra].filter(Boolean).join(" · ");
    const where = place(worst) ?? worst.evidence.holder;
    return tile(name, tone(worst), [what, where && code(visible(where))], () => choose(worst));
  }
  const causes = visible(verdict?.causes.join(", ") ?? "");
  const [state, words] = {
    found: ["warning", [causes, extra].filter(Boolean).join(" · ")],
    not_checked: ["note", "Not fully checked"],
    ignores: ["note", `Ignores ${causes}`],
    too_early: ["idle", "Too early to tell"],
    passed: ["ok", calm || "Passed"],
  }[verdict?.outcome] ?? ["idle", "No result"];
  const note = findings.find((finding) => finding.cause === "not_checked") ?? findings.at(-1);
  return tile(name, state, words, note && (() => choose(note)));
}

/** Clipping checks nothing, so it gets no tick. */
function clippingTile(scalars) {
  const { clipped_fraction: shares, norm_before, norm_before_max, norm_after_max } =
    scalars?.series ?? {};
  if (!shares?.length) return tile("Clipping", "idle", norm_before?.length ? "Off" : "No data");
  const clipped = shares.filter(([, share]) => toNumber(share) > 0).length / shares.length;
  const after = new Map(norm_after_max);
  const isCut = ([step, norm]) => toNumber(norm) > 1.001 * toNumber(after.get(step) ?? norm);
  const between = !clipped && norm_before_max?.some(isCut);
  const words = `Acted on ${number(100 * clipped, 2)}% of logged steps`;
  return tile("Clipping", "note", between ? "Acted between logged steps" : words);
}

function tile(name, state, content, onclick) {
  const parts = [icon(state), html("strong", {}, name), html("span", {}, content)];
  return html(onclick ? "button" : "div", { class: `tile ${state}`, onclick }, parts);
}

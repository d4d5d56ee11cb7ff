// The verdict that `run_verdict.py` has reached, and one tile for each part of the guard.

import { code, html } from "../dom.js";
import { CHECKS, gravest, headline, icon, isAlarm, place, prose } from "../findings.js";
import { runHeadline, tone } from "../findings.js";
import { bytes, count, number, toNumber, visible, whole } from "../format.js";
import { totals } from "./memory.js";

export function drawStatus(data, lastStep, choose) {
  const { verdict } = data;
  const findings = data.findings.filter(
    (finding) => !finding.earlier && !verdict.withdrawn.includes(finding.time),
  );
  const now = (name) => (data[name]?.earlier ? null : data[name]);
  const [scalars, memory] = [now("scalars"), now("memory")];
  const total = memory && totals(memory).at(-1);
  const [skipped, rollbacks] = [now("anomaly")?.skipped_batches, data.loss.rollbacks.length];
  const progress = data.findings.filter(({ check, earlier }) => check === "progress" && !earlier);
  const stalls = progress.filter(({ cause }) => cause === "stalled").length;
  const waited = progress.find(({ cause }) => cause === "slow_loader")?.evidence.wait_share;
  const guess = toNumber(now("learning")?.guess);
  // What a check's tile says when it has passed, and besides a finding.
  const remarks = {
    anomaly: [
      lastStep > 0 && `None up to step ${whole(lastStep)}`,
      skipped > 0 && `${count(skipped, "batch", "batches")} skipped`,
      rollbacks > 0 && count(rollbacks, "rollback"),
    ],
    learning: [guess ? `Beats guessing (${number(guess)})` : "The model learns"],
    progress: [
      (stalls ? `${count(stalls, "stall")}, now over` : "No stall") +
        (waited ? `; waited for batches ${number(100 * waited, 2)}% of the time` : ""),
    ],
    memory: [total > 0 && `${bytes(total)}, no leak found`],
  };
  const tiles = Object.entries(CHECKS).map(([check, { title }]) => {
    const found = findings.filter((finding) => finding.check === check);
    return checkTile(title, verdict.checks[check], found, remarks[check] ?? [], choose);
  });
  tiles.push(clippingTile(scalars));
  return [header(verdict, findings), html("div", { class: "tiles" }, tiles)];
}

function header(verdict, findings) {
  const title = runHeadline(verdict);
  const tellsEnding = title !== verdict.title;
  // "Training is diverging" is out of date once the run has been rolled back.
  const isCurrent = ({ evidence }) => !(tellsEnding && evidence.facts?.Rollback);
  const worst = gravest(findings.filter(isAlarm).filter(isCurrent));
  const course = verdict.course.map((each) => (each === title ? `${verdict.title}.` : each));
  const lines = [
    worst && html("p", {}, prose(worst.summary)),
    html("p", { class: "course" }, visible(course.join(" "))),
  ];
  const parts = [icon(verdict.tone), html("h1", {}, visible(title)), html("div", {}, lines)];
  return html("div", { class: "verdict" }, parts);
}

/** A name that is too long is shortened, and its line number is not. */
function location(text) {
  const [, name, line] = visible(text).match(/^(.*?)(:\d+)?$/s);
  return html("span", { class: "place", title: visible(text) }, code(name), line && code(line));
}

function checkTile(name, verdict, findings, [calm, ...extra], choose) {
  const alarms = findings.filter(isAlarm);
  const worst = gravest(alarms);
  if (worst) {
    const more = alarms.length > 1 && `${whole(alarms.length - 1)} more`;
    const parts = [headline(worst), more, ...extra].filter(Boolean);
    const what = parts.join(" · ").replace(/(\d) /g, "$1\u00a0"); // a count stays with its noun
    const where = place(worst) ?? worst.evidence.holder;
    return tile(name, tone(worst), [what, where && location(where)], () => choose(worst));
  }
  const causes = visible(verdict?.causes.join(", ") ?? "");
  const [state, words] = {
    found: ["warning", [causes, ...extra].filter(Boolean).join(" · ")],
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

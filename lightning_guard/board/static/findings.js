// What several panels need to know about findings.

import { code, html } from "./dom.js";
import { visible, whole } from "./format.js";

export { CHECKS } from "./checks.js"; // `assets.py` writes it from the registry
const WEIGHTS = { note: 0, warning: 1, error: 2 };
const SYMBOLS = { ok: "✓", note: "i", warning: "!", error: "×", idle: "–" };
// For causes whose names do not speak for themselves.
const HEADLINES = new Map([
  ["bad_input", "NaN or Inf in the batch"],
  ["bad_state", "NaN or Inf in the model"],
  ["domain", "Argument out of domain"],
  ["unknown", "Origin unknown"],
  ["sum_reduction", "A sum, not a mean"],
  ["nonfinite", "Not finite in large batches"],
  ["batch_coupled", "Samples coupled by design"],
  ["short_window", "Short accumulation window"],
  ["native", "Native memory growth"],
  ["near_limit", "Near the memory limit"],
  ["no_gradient", "Weights get no gradient"],
  ["not_optimized", "Weights in no optimizer"],
  ["not_moving", "Weights do not move"],
  ["stale_gradient", "Old gradient applied again"],
  ["wrong_mode", "Wrong train or eval mode"],
  ["duplicate_samples", "The same samples repeat"],
  ["replicas_diverged", "Weights differ across ranks"],
  ["wrong_loss_input", "The loss gets the wrong values"],
  ["target_leak", "The model sees its targets"],
  ["padding_in_loss", "Padding counts in the loss"],
  ["validation_leak", "Validation samples were trained on"],
  ["input_mismatch", "Validation inputs on another scale"],
  ["ordered_labels", "Batches sorted by class"],
  ["stale_metric", "A metric is not reset"],
  ["stalled", "Stall"],
  ["bad_resume", "State was lost in the resume"],
]);

/** Return a name that is short enough for a link: the cause, and an FNV-1a hash of the rest. */
export function identify({ time, rank, cause, summary }) {
  const mix = (hash, character) => Math.imul(hash ^ character.codePointAt(0), 16777619) >>> 0;
  return `${cause}-${[...`${time} ${rank} ${summary}`].reduce(mix, 2166136261).toString(36)}`;
}

export function isAlarm(finding) {
  return finding.severity !== "note";
}

/** Return the first of the most severe findings: later ones are often its consequences. */
export function gravest(findings) {
  const graver = (a, b) => (WEIGHTS[b.severity] > WEIGHTS[a.severity] ? b : a);
  return findings.length ? findings.reduce(graver) : null;
}

/** Return "error", "warning", "note" or, for a check that passed, "ok". */
export function tone(finding) {
  if (isAlarm(finding)) return finding.severity === "error" ? "error" : "warning";
  return finding.cause === "verified" ? "ok" : "note";
}

export function symbol(state) {
  return SYMBOLS[state];
}

export function icon(state) {
  return html("span", { class: `icon ${state}`, role: "img", "aria-label": state }, symbol(state));
}

export function headline(finding) {
  const words = finding.cause.replaceAll("_", " ");
  return HEADLINES.get(finding.cause) ?? words.charAt(0).toUpperCase() + words.slice(1);
}

export function stepOf(finding) {
  return `global step ${whole(finding.step)}`;
}

/** How a run came out of its trouble says more than a count of warnings, unless it has failed. */
export function runHeadline({ title, tone, ending }) {
  return tone === "error" || !ending ? title : ending;
}

/** Our sentences put code between backticks. */
export function prose(text) {
  const parts = visible(text).split(/`([^`]+)`/);
  return html("span", {}, parts.map((part, index) => (index % 2 ? code(part) : part)));
}

export function place({ file, line }) {
  return file ? file.split(/[\\/]/).at(-1) + (line == null ? "" : `:${line}`) : null;
}

// The whole gradient's norm before and after clipping.

import { lineChart } from "../chart.js";
import { code, emptyState } from "../dom.js";
import { number, toNumber, whole } from "../format.js";
import { takeaway } from "../panel.js";
import { extent, logarithmic, steps } from "../scales.js";
import { HEIGHT } from "./heat_map.js";

const INKS = { before: ["orange", "violet"], after: ["blue", "green"] };

export function drawClipping(width, scalars, end) {
  const read = (tag) => (scalars.series[tag] ?? []).map(([step, norm]) => [step, toNumber(norm)]);
  const tags = Object.keys(scalars.series).filter((tag) => scalars.series[tag].length);
  // Optimizers after the first have a suffix such as "_optimizer_1".
  const suffixes = tags
    .map((tag) => tag.match(/^norm_before(_optimizer_\d+|)$/)?.[1])
    .filter((suffix) => suffix !== undefined);
  const isClipped = suffixes.some((suffix) => read(`norm_after${suffix}`).length);
  const lines = (side, name) =>
    (suffixes.length ? suffixes : [""]).map((suffix, index) => ({
      name: name + suffix.replace("_optimizer_", ", optimizer "),
      kind: INKS[side][index % 2] + (index < 2 ? "" : " dashed"),
      logged: read(`norm_${side}${suffix}`),
      peaks: read(`norm_${side}_max${suffix}`),
    }));
  const [before, after] = [lines("before", isClipped ? "before" : "norm"), lines("after", "after")];

  // Only clipping by norm knows every step's norm. The anomaly check does too, of all optimizers.
  const isManual = tags.includes("unclipped_norm_max");
  const scanned = read(isManual ? "unclipped_norm_max" : "gradient_norm_max");
  if (before.some(({ peaks }) => !peaks.length)) {
    if (before.length === 1) before[0].peaks = scanned;
    else before.push({ name: "largest of any", kind: "red faint", logged: [], peaks: scanned });
  }
  const series = [...before, ...after].map((line) => ({ ...line, points: highest(line) }));
  const points = series.flatMap((line) => line.points);
  const advice = ["Set ", code("Trainer(gradient_clip_val=...)"), " to see what clipping removes."];
  if (!points.length) return emptyState("No clipping logged", advice);

  const chart = lineChart({
    title: isClipped ? "Before and after clipping" : "Whole gradient",
    width,
    height: HEIGHT,
    x: steps(...extent([scalars.earlier ? null : end, ...points.map(([step]) => step)])),
    y: logarithmic(points.map(([, norm]) => norm)),
    xTitle: "step",
    series,
    describe: (step) => `Logged at step ${whole(step)}`,
  });
  const largest = isClipped
    ? `${peak(before, " before clipping")}, ${peak(after, " after")}`
    : peak(before, "");
  const hasPeaks = before.every(({ peaks }) => peaks.length);
  const how = hasPeaks && "A point covers the steps since the last one. ";
  return [chart, takeaway(scalars, `Largest shown: ${largest}. `, how, !isClipped && advice)];
}

/** Return the largest norm since each last point, or else the logging steps' own norms. */
function highest({ logged, peaks }) {
  if (!peaks.length) return logged;
  const own = new Map(logged.filter(([, norm]) => Number.isFinite(norm)));
  const raised = peaks.map(([step, norm]) => [step, Math.max(norm, own.get(step) ?? 0)]);
  const broken = logged.filter(([step]) => !own.has(step)); // which the peaks leave out
  return [...raised, ...broken].sort(([a], [b]) => a - b);
}

function peak(lines, when) {
  const norms = lines.flatMap(highest).map(([, norm]) => norm);
  const largest = number(norms.some(Number.isFinite) ? extent(norms)[1] : (norms[0] ?? NaN));
  const seesAll = lines.some(({ peaks }) => peaks.length);
  return largest + when + (seesAll ? "" : " (logging steps only)");
}

// The whole gradient's norm before and after clipping.

import { lineChart } from "../chart.js";
import { code, emptyState } from "../dom.js";
import { number, toNumber, whole } from "../format.js";
import { takeaway } from "../panel.js";
import { extent, logarithmic, steps } from "../scales.js";
import { HEIGHT } from "./heat_map.js";

const INKS = { norm_before: ["orange", "violet"], norm_after: ["blue", "green"] };

export function drawClipping(width, scalars) {
  const after = lines(scalars, "norm_after", "after");
  const before = lines(scalars, "norm_before", after.length ? "before" : "norm");
  const series = before.length
    ? [...before, ...after]
    : lines(scalars, "gradient_norm_max", "largest since the last point");
  const advice = ["Set ", code("Trainer(gradient_clip_val=...)"), " to see what clipping removes."];
  if (!series.length) return emptyState("No clipping logged", advice);

  const points = series.flatMap((line) => line.points);
  const chart = lineChart({
    title: after.length ? "Before and after clipping" : "Whole gradient",
    width,
    height: HEIGHT,
    x: steps(...extent(points.map(([step]) => step))),
    y: logarithmic(points.map(([, norm]) => norm)),
    xTitle: "step",
    series,
    describe: (step) => `Step ${whole(step)}`,
  });
  const peaks = `Largest shown: ${peak(before)} before clipping, ${peak(after)} after.`;
  return [chart, takeaway(scalars, after.length ? peaks : advice)];
}

/** Return a line for each optimizer. Those after the first have a suffix such as "_optimizer_1". */
function lines({ series }, scalar, label) {
  const inks = INKS[scalar] ?? INKS.norm_before;
  return Object.entries(series)
    .filter(([name, points]) => name.startsWith(scalar) && points.length)
    .map(([name, points], index) => ({
      name: name.replace(scalar, label).replace("_optimizer_", ", optimizer "),
      kind: inks[index % inks.length] + (index < inks.length ? "" : " dashed"),
      points: points.map(([step, norm]) => [step, toNumber(norm)]),
    }));
}

function peak(series) {
  const norms = series.flatMap((line) => line.points.map(([, norm]) => norm));
  return number(norms.some(Number.isFinite) ? extent(norms)[1] : norms[0] ?? NaN);
}

// The whole gradient's norm before and after clipping.

import { lineChart } from "../chart.js";
import { code, emptyState } from "../dom.js";
import { number, toNumber, whole } from "../format.js";
import { takeaway } from "../panel.js";
import { extent, logarithmic, steps } from "../scales.js";
import { HEIGHT } from "./heat_map.js";

export function drawClipping(width, scalars) {
  const read = (name) => scalars[name].map(([step, value]) => [step, toNumber(value)]);
  const [before, after, largest] = ["norm_before", "norm_after", "gradient_norm_max"].map(read);
  const advice = ["Set ", code("Trainer(gradient_clip_val=...)"), " to see what clipping removes."];
  if (!before.length && !largest.length) return emptyState("No clipping logged", advice);

  const series = before.length
    ? [
        { name: "before", kind: "orange", points: before },
        { name: "after", kind: "blue", points: after },
      ]
    : [{ name: "largest since the last point", kind: "orange", points: largest }];
  const points = series.flatMap((line) => line.points);
  const chart = lineChart({
    title: before.length ? "Before and after clipping" : "Not clipped",
    width,
    height: HEIGHT,
    x: steps(...extent(points.map(([step]) => step))),
    y: logarithmic(points.map(([, norm]) => norm)),
    xTitle: "step",
    series,
    describe: (step) => `Step ${whole(step)}`,
  });
  const peak = (line) => number(extent(line.map(([, norm]) => norm))[1]);
  const isFinite = (line) => line.some(([, norm]) => Number.isFinite(norm));
  const peaks = `Largest shown: ${peak(before)} before clipping, ${peak(after)} after.`;
  const sentence = before.length ? isFinite(before) && isFinite(after) && peaks : advice;
  return [chart, takeaway(scalars, sentence)];
}

// The whole gradient's norm before and after clipping.

import { lineChart } from "../chart.js";
import { code, emptyState } from "../dom.js";
import { number, toNumber, whole } from "../format.js";
import { takeaway } from "../panel.js";
import { extent, logarithmic, steps } from "../scales.js";
import { HEIGHT } from "./heat_map.js";

const INKS = [["orange", "blue"], ["violet", "green"]];

export function drawClipping(width, scalars) {
  const read = (name) => scalars.series[name]?.map(([step, norm]) => [step, toNumber(norm)]) ?? [];
  // Optimizers after the first add a suffix, such as "_optimizer_1", to the names.
  const suffixes = Object.keys(scalars.series)
    .filter((name) => name.startsWith("norm_before"))
    .map((name) => name.slice("norm_before".length));
  const clipped = suffixes.flatMap((suffix, optimizer) =>
    ["before", "after"].map((moment, index) => ({
      name: moment + suffix.replace(/_optimizer_/, ", optimizer "),
      kind: INKS[optimizer % INKS.length][index] + (optimizer < INKS.length ? "" : " dashed"),
      points: read(`norm_${moment}${suffix}`),
    })),
  );
  const [before, after] = [0, 1].map((moment) =>
    clipped.filter((_, index) => index % 2 === moment).flatMap((line) => line.points),
  );
  const largest = read("gradient_norm_max");
  const advice = ["Set ", code("Trainer(gradient_clip_val=...)"), " to see what clipping removes."];
  if (!before.length && !largest.length) return emptyState("No clipping logged", advice);

  const series = before.length
    ? clipped
    : [{ name: "largest since the last point", kind: "orange", points: largest }];
  const points = series.flatMap((line) => line.points);
  const chart = lineChart({
    title: before.length ? "Before and after clipping" : "Whole gradient",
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

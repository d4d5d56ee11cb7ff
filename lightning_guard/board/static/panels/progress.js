// Steps against the clock, on which a stall is a flat stretch.

import { lineChart } from "../chart.js";
import { emptyState } from "../dom.js";
import { prose } from "../findings.js";
import { count, duration, number, timeUnit, whole } from "../format.js";
import { takeaway } from "../panel.js";
import { legendEntry } from "../plot.js";
import { extent, linear, steps } from "../scales.js";
import { HEIGHT } from "./heat_map.js";

/** `findings` are the progress check's. A stall is known from its report, or from its end. */
export function drawProgress(width, pace, began, findings) {
  if (pace.length < 2) return emptyState("No pace yet", "It is drawn from two logging steps on.");
  const since = ({ time }) => (Date.parse(time) - Date.parse(began)) / 1000;
  const stalls = findings
    .filter(({ cause }) => cause === "stalled")
    .map((stall) => {
      const end = findings.find(({ evidence }) => evidence.resolves?.includes(stall.time));
      const from = since(stall) - stall.evidence.seconds;
      // The watchdog notices the end a moment late, when further steps may have been logged.
      const next = pace.find(([, step]) => step > stall.step)?.[0] ?? Infinity;
      return { step: stall.step, from, to: Math.max(Math.min(since(end ?? stall), next), from) };
    });
  const flat = stalls.flatMap(({ step, from, to }) => [[from, step], [to, step]]);
  const points = [...flat, ...pace].sort(([a], [b]) => a - b);
  const [[start, first], [end, last]] = [points[0], points.at(-1)];
  const shade = (plot, { from, to }) => {
    const box = { x: plot.x(from), width: plot.x(to) - plot.x(from), height: plot.height };
    plot.add("rect", { ...box, y: plot.top, class: "taken" });
  };
  const chart = lineChart({
    title: "Steps over time",
    width,
    height: HEIGHT,
    x: linear(Math.min(start, 0), end, timeUnit(end)),
    y: steps(...extent(points.map(([, step]) => step))),
    series: [{ name: "global step", kind: "blue", points }],
    keys: stalls.length > 0 && legendEntry("patch taken", "stall"),
    describe: duration,
    format: whole,
    under: (plot) => stalls.forEach((stall) => shade(plot, stall)),
  });
  const rate = `${count(last - first, "step")} in ${duration(end - start)}`;
  const sentences = [
    `${rate}, or ${number((last - first) / (end - start))} a second. `,
    stalls.map(
      ({ step, from, to }) => `It stood still for ${duration(to - from)} at step ${whole(step)}. `,
    ),
    findings.filter(({ cause }) => cause === "slow_loader").map(({ summary }) => prose(summary)),
  ];
  return [chart, takeaway(null, sentences)];
}

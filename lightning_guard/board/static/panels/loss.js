// The loss over the run, with a mark for each finding, skip, rollback, resume and stall.

import { lineChart } from "../chart.js";
import { svg } from "../dom.js";
import { number, toNumber, visible, whole } from "../format.js";
import { takeaway } from "../panel.js";
import { Plot, legendEntry } from "../plot.js";
import { extent, linear, logarithmic, steps } from "../scales.js";
import { MARKERS_HEIGHT, drawMarkers } from "./markers.js";

const INKS = ["blue", "violet", "green"];

export function drawLoss(width, loss, learning, findings, [first, last], visit) {
  const read = (points) => points.map(([step, value]) => [step, toNumber(value)]);
  const series = [
    { name: "before the resume", kind: "grey", points: read(loss.before_resume) },
    ...loss.training.map((points, index, all) => ({
      name: all.length > 1 ? `training ${index + 1}` : "training",
      kind: `${INKS[index % INKS.length]} thin`,
      points: read(points),
    })),
    { name: visible(loss.validation.tag), kind: "orange", points: read(loss.validation.points) },
  ];
  const points = series.flatMap((line) => line.points);
  const x = steps(...extent([first, last, ...points.map(([step]) => step)]));
  const shared = { width, x, xTitle: "step", top: MARKERS_HEIGHT };
  if (!points.length) {
    const plot = new Plot({ ...shared, height: MARKERS_HEIGHT + 24, label: "Findings by step" });
    drawMarkers(plot, findings, visit);
    return [plot.element, takeaway(null, "No loss has been recorded for this run.")];
  }

  const guess = toNumber(learning?.guess);
  const stalls = findings.filter(({ cause }) => cause === "stalled").map(({ step }) => step);
  const moments = { skip: loss.skips, resume: loss.resumes, stall: stalls };
  const keys = [
    guess !== null && legendEntry("grey dashed", "guessing"),
    loss.rollbacks.length > 0 && legendEntry("patch rollback", "rolled back"),
    Object.entries(moments).map(([kind, at]) => at.length > 0 && legendEntry(`tick ${kind}`, kind)),
  ];
  const chart = lineChart({
    ...shared,
    label: "Loss by step",
    height: 260,
    y: lossAxis([guess, ...points.map(([, value]) => value)]),
    series,
    keys,
    describe: (step) => `Global step ${whole(step)}`,
    format: (value) => number(value, 4),
    under: (plot) => drawMarks(plot, loss.rollbacks, moments, guess),
    over: (plot) => drawMarkers(plot, findings, visit),
  });
  return [chart, takeaway(null, describeFit(learning, guess), describeMarks(loss))];
}

/** A logarithmic axis shows both a divergence and what came after it, but no negative loss. */
function lossAxis(values) {
  const [low, high] = extent(values);
  if (low >= 0) return logarithmic(values);
  return linear(low - 0.05 * (high - low), high + 0.05 * (high - low));
}

function drawMarks(plot, rollbacks, moments, guess) {
  for (const [from, to] of rollbacks) {
    const [left, right] = [plot.x(to), plot.x(from)].map((at) => Math.max(at, plot.left));
    const band = { x: left, y: plot.top, width: Math.max(right - left, 1), height: plot.height };
    const arrow = `M${right} ${plot.bottom - 8}H${left}m5 -4l-5 4l5 4`;
    const title = svg("title", {}, `Rolled back from step ${whole(from)} to ${whole(to)}`);
    const parts = [title, svg("rect", band), svg("path", { d: arrow, class: "series" })];
    plot.add("g", { class: "rollback" }, parts);
  }
  for (const [kind, at] of Object.entries(moments)) {
    const top = kind === "skip" ? plot.bottom - 12 : plot.top;
    for (const x of at.map(plot.x)) plot.line(x, top, x, plot.bottom, `series moment ${kind}`);
  }
  if (guess !== null) {
    plot.line(plot.left, plot.y(guess), plot.right, plot.y(guess), "series grey dashed guess");
  }
}

function describeFit(learning, guess) {
  if (!learning) return null;
  const [own, other] = [learning.own, learning.other].map((value) => number(toNumber(value)));
  return [
    `At step ${whole(learning.global_step)} the predictions had a mean loss of ${own} with their `,
    `own targets, and ${other} with other samples' targets. `,
    guess !== null && `Guessing gives ${number(guess)}. `,
  ];
}

function describeMarks({ rollbacks, skips, resumes }) {
  const latest = (items, words) =>
    (items.length > 6 ? "… " : "") + items.slice(-6).map(words).join(", ");
  const span = ([from, to]) => `from step ${whole(from)} to ${whole(to)}`;
  const at = (list) => `at step${list.length > 1 ? "s" : ""} ${latest(list, whole)}. `;
  return [
    resumes.length > 0 && `Resumed ${at(resumes)}`,
    rollbacks.length > 0 && `Rolled back ${latest(rollbacks, span)}. `,
    skips.length > 0 && `Skipped a batch ${at(skips)}`,
  ];
}

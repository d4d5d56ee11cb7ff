// Memory by process over time, and the total's way to the limit.

import { lineChart, split } from "../chart.js";
import { code, emptyState, html } from "../dom.js";
import { byteUnit, bytes, duration, timeUnit, toNumber, visible, whole } from "../format.js";
import { takeaway } from "../panel.js";
import { legendEntry } from "../plot.js";
import { extent, linear } from "../scales.js";

const COLOURS = new Map([["main", "blue"], ["workers", "orange"], ["device", "green"]]);
const PHASES = ["train", "validation", "test", "predict"];
const HEIGHT = 230;

/** Return what counts against the limit at each sample: the main process plus its workers. */
export function totals({ processes: { main, workers } }) {
  return main.map((amount, index) => (amount == null ? null : amount + (workers?.[index] ?? 0)));
}

/** `state` is the run's. One that has finished has no future to draw. */
export function drawMemory(width, memory, state) {
  if (!memory?.seconds.length) {
    return emptyState(
      "No memory samples yet",
      [code("MemoryTracker"), ", which ", code("Guard()"), " includes, measures the main process"],
      " and its workers. The first samples arrive by the end of the first epoch.",
    );
  }
  const [left, right] = split(width, 0.56);
  const charts = [byProcess(left, memory), toLimit(right, memory, state !== "finished")];
  return [html("div", { class: "charts" }, charts), takeaway(memory, outlook(memory, state))];
}

function byProcess(width, memory) {
  const series = Object.entries(memory.processes).map(([name, amounts]) => ({
    name: visible(name),
    kind: COLOURS.get(name) ?? "orange faint",
    minor: !COLOURS.has(name),
    points: overTime(memory, amounts),
    dots: amounts.length === 1,
  }));
  // What a finding about the main process rests on. Older records lack it.
  if (memory.allocated?.some((amount) => amount !== null)) {
    const points = overTime(memory, memory.allocated);
    series.splice(1, 0, { name: "allocated", kind: "blue dashed", points });
  }
  const seen = PHASES.filter((phase) => memory.phases.includes(phase));
  return lineChart({
    ...axes(memory, series),
    title: memory.ranks > 1 ? `By process, over ${whole(memory.ranks)} ranks` : "By process",
    width,
    series,
    keys: seen.map((phase) => legendEntry(`patch phase ${phase}`, phase)),
    under: (plot) => markPhases(plot, memory),
  });
}

function toLimit(width, memory, mayGoOn) {
  const total = overTime(memory, totals(memory));
  const [now, used] = total.findLast(([, amount]) => amount !== null) ?? [0, 0];
  const limit = memory.limit_bytes;
  const series = [{ name: "total", kind: "violet", points: total, dots: total.length === 1 }];
  const remaining = limit && mayGoOn ? secondsToLimit(memory) : null;
  // Other programs can hold part of the limit, which this run then meets below the line.
  let ceiling = limit;
  if (remaining !== null) {
    ceiling = Math.min(used + remaining * memory.forecast.bytes_per_second, limit);
    const points = [[now, used], [now + remaining, ceiling]];
    series.push({ name: "forecast", kind: "violet dashed", points });
  }
  const drawLimit = (plot) => {
    const taken = { y: plot.y(limit), height: plot.y(ceiling) - plot.y(limit) };
    plot.add("rect", { ...taken, x: plot.left, width: plot.width, class: "taken" });
    plot.line(plot.left, plot.y(limit), plot.right, plot.y(limit), "series red limit");
    plot.text(plot.left + 4, plot.y(limit) - 9, `limit ${bytes(limit)}`, "start", "label red");
  };
  const title = limit ? "Against the limit" : "In total";
  const under = limit ? drawLimit : null;
  const keys = ceiling < 0.99 * limit && legendEntry("patch taken", "other use");
  return lineChart({ ...axes(memory, series, limit), title, width, series, under, keys });
}

function overTime({ seconds }, amounts) {
  return seconds.map((second, index) => [second, toNumber(amounts[index])]);
}

function secondsToLimit({ forecast }) {
  return Number.isFinite(forecast?.seconds_to_limit) ? forecast.seconds_to_limit : null;
}

function axes({ seconds, steps, phases }, series, limit) {
  const points = series.flatMap((line) => line.points);
  const [start, end] = extent(points.map(([second]) => second));
  const [, most] = extent([limit, ...points.map(([, amount]) => amount)]);
  const describe = (second) => {
    const index = seconds.lastIndexOf(second);
    const position = index < 0 ? [] : [`step ${whole(steps[index])}`, phases[index]];
    return [duration(second), ...position].join(" · ");
  };
  const x = linear(start < 0.05 * end ? 0 : start, end, timeUnit(end));
  const y = linear(0, most * 1.1, byteUnit(most));
  return { height: HEIGHT, x, y, describe, format: bytes };
}

/** A sample's phase is taken to reach back to the sample before it. */
function markPhases(plot, { seconds, phases }) {
  let from = plot.x(seconds[0]);
  phases.forEach((phase, index) => {
    if (phase === phases[index + 1]) return;
    const width = plot.x(seconds[index]) - from;
    if (PHASES.includes(phase)) {
      const band = { x: from, width, class: `phase ${phase}` };
      plot.add("rect", { ...band, y: plot.top, height: plot.height, opacity: 0.14 });
      plot.add("rect", { ...band, y: plot.bottom - 5, height: 5 });
    }
    from += width;
  });
}

function outlook(memory, state) {
  const { forecast, limit_bytes: limit } = memory;
  const used = totals(memory).findLast((amount) => amount !== null) ?? 0;
  const [step, seconds] = [memory.steps.at(-1), memory.seconds.at(-1)];
  const when = `At step ${whole(step)}, ${duration(seconds)} into the run`;
  const usage = `${when}: ${bytes(used)}${limit ? ` of ${bytes(limit)}` : ""} in use`;
  if (!(forecast?.bytes_per_second > 0)) return `${usage}, with no growth forecast.`;
  const growth = `${usage}, growing by ${bytes(60 * forecast.bytes_per_second)} a minute.`;
  const remaining = secondsToLimit(memory);
  if (remaining === null) return growth;
  const ending = {
    finished: ", and the run finished before that",
    live: forecast.finishes_first && ", but the run should finish first",
  }[state];
  return `${growth} The limit was then ${duration(remaining)} away${ending || ""}.`;
}

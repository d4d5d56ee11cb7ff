// A heat map by layer and step.

import { code, emptyState, html } from "../dom.js";
import { count, number, visible, whole } from "../format.js";
import { NO_GRADIENT, RAMP, UNTRAINED, colour, colourRange } from "../heat_grid.js";
import { decode, pool, untrainedAs } from "../heat_grid.js";
import { matchingRows } from "../layer_filter.js";
import { longList } from "../long_list.js";
import { takeaway } from "../panel.js";
import { Plot, figure, legendEntry } from "../plot.js";
import { steps } from "../scales.js";
import { hideTooltip, showTooltip } from "../tooltip.js";

export const HEIGHT = 280;
const LEAST_BAND_HEIGHT = 2;
const LABEL = { height: 14, characterWidth: 6.7, mostCharacters: 30 };

/**
 * `end` is the run's last step, and `ratio` the global steps for each step that Lightning logs by.
 * `words` has the map's `label` and what its `absent` and `zero` cells mean; `neverAny` and
 * `alwaysZero` say that of whole rows.
 */
export function drawHeatMap(width, map, filter, { end, ratio }, words) {
  const layers = { ...map, ratio };
  const { names, first_step, last_step, steps_per_column } = layers;
  const rows = matchingRows(names, filter);
  if (!rows.length) {
    const example = code(visible(names[0]));
    return emptyState("No layer matches the filter", "Layers have names such as ", example, ".");
  }

  const longest = rows.reduce((most, row) => Math.max(most, names[row].length), 8);
  const characters = Math.min(longest, LABEL.mostCharacters, Math.floor(width / 24));
  const grid = decode(layers);
  const plot = new Plot({
    width,
    height: HEIGHT,
    left: Math.ceil(characters * LABEL.characterWidth) + 12,
    x: steps(first_step * ratio, Math.max((last_step + 1) * ratio, map.earlier ? 0 : end)),
    xTitle: "step",
    label: words.label,
  });
  const bands = pool(grid, rows, Math.floor(plot.height / LEAST_BAND_HEIGHT));
  const cells = bands.flatMap((band) => band.cells);
  const range = colourRange(cells.map((cell) => cell.value));
  // The last column may reach beyond the run's end, where the frame cuts it off.
  const column = plot.x((first_step + steps_per_column) * ratio) - plot.left;
  const canvas = paint(plot, bands, range, column);
  labelRows(plot, bands, (row) => shorten(visible(names[row]), characters));
  pointOut(plot, bands, column);
  followPointer(plot, layers, bands, column, words);

  const amount = count(names.length, "layer");
  const title = `By layer (${filter.trim() ? `${whole(rows.length)} of ${amount}` : amount})`;
  const stack = html("div", { class: "stack" }, canvas, plot.element);
  return [
    figure(title, legend(cells, range, words), stack),
    takeaway(layers, idleLayers(names, grid, rows, words), highlights(layers, grid, cells)),
  ];
}

/** Return the first and the last step of a column. */
function stepsOf({ first_step, last_step, steps_per_column, ratio }, column) {
  const first = first_step + column * steps_per_column;
  const last = Math.min(first + steps_per_column - 1, last_step);
  return [first, last].map((step) => Math.round(step * ratio));
}

function describeSteps(layers, column) {
  const [first, last] = stepsOf(layers, column).map(whole);
  return first === last ? `step ${first}` : `steps ${first} to ${last}`;
}

function paint(plot, bands, range, columnWidth) {
  const image = new ImageData(bands[0].cells.length, bands.length);
  bands.forEach(({ cells }, band) => {
    const offset = (column) => 4 * (band * image.width + column);
    cells.forEach(({ value, column }) => image.data.set(colour(value, range), offset(column)));
  });
  const canvas = html("canvas", { width: image.width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  canvas.style.width = `${columnWidth * image.width}px`;
  const frame = html("div", { class: "frame" }, canvas);
  const box = { left: plot.left, top: plot.top, width: plot.width, height: plot.height };
  for (const [side, pixels] of Object.entries(box)) frame.style[side] = `${pixels}px`;
  return frame;
}

/** Read the rows themselves: on the screen, one that is trained hides a neighbour that is not. */
function idleLayers(names, grid, rows, words) {
  const describe = (row) => {
    const values = grid.rowOf(row).filter((value) => value !== NO_GRADIENT);
    if (!values.length) return words.neverAny;
    if (values.every((value) => value === 0)) return words.alwaysZero;
    return untrainedAs(values[0])?.[0];
  };
  const groups = new Map();
  for (const row of rows) {
    const what = describe(row);
    if (what) (groups.get(what) ?? groups.set(what, []).get(what)).push(code(visible(names[row])));
  }
  return [...groups].map(([what, named]) => [
    `${count(named.length, "layer")} ${what}: `,
    longList(`${words.label} ${what}`, named, 6),
    ". ",
  ]);
}

function labelRows(plot, bands, label) {
  const height = plot.height / bands.length;
  const every = Math.ceil(LABEL.height / height);
  bands.forEach(({ members }, band) => {
    const y = plot.top + (band + 0.5) * height;
    if (band % every === 0) plot.text(plot.left - 8, y, label(members[0]), "end", "label layer");
  });
}

function shorten(name, characters) {
  return name.length > characters ? `…${name.slice(1 - characters)}` : name;
}

/** Return the largest finite cell and the first non-finite one, either of which may be missing. */
function notable(cells) {
  const best = (among, isBetter) => among.reduce((a, b) => (a && !isBetter(b, a) ? a : b), null);
  const finite = cells.filter(({ value }) => Number.isFinite(value) && value >= 0);
  const broken = cells.filter(({ value }) => !Number.isFinite(value));
  return [best(finite, (a, b) => a.value > b.value), best(broken, (a, b) => a.column < b.column)];
}

/** Ring the notable cells, which are a few pixels in a large map. */
function pointOut(plot, bands, width) {
  const height = plot.height / bands.length;
  if (height > 8) return;
  for (const cell of notable(bands.flatMap((band) => band.cells)).filter(Boolean)) {
    const band = bands.findIndex(({ members }) => members.includes(cell.row));
    const cx = Math.min(plot.left + (cell.column + 0.5) * width, plot.right);
    plot.add("circle", { cx, cy: plot.top + (band + 0.5) * height, r: 8, class: "spot" });
  }
}

function followPointer(plot, layers, bands, columnWidth, words) {
  plot.element.addEventListener("pointerleave", hideTooltip);
  plot.element.addEventListener("pointermove", (event) => {
    const [x, y] = plot.locate(event);
    const band = bands[Math.floor(((y - plot.top) / plot.height) * bands.length)];
    const cell = band?.cells[Math.floor((x - plot.left) / columnWidth)];
    if (!cell || x > plot.right) return hideTooltip();
    const absence = untrainedAs(cell.value)?.[0] ?? words.absent;
    const value = cell.value < 0 ? absence : number(cell.value);
    const rows = [[describeSteps(layers, cell.column), value]];
    if (band.members.length > 1) rows.push(["largest of", count(band.members.length, "layer")]);
    showTooltip(event, visible(layers.names[cell.row]), rows);
  });
}

function legend(cells, range, words) {
  const has = (test) => cells.some(({ value }) => test(value));
  const [low, high] = range.map((end) => number(end, 2));
  const ramp = html("i", { class: "ramp" });
  ramp.style.background = `linear-gradient(90deg, ${RAMP.map((stop) => `rgb(${stop})`)})`;
  return html(
    "span",
    { class: "legend" },
    html("span", { class: "key" }, `≤ ${low}`, ramp, `≥ ${high}`),
    has((value) => !Number.isFinite(value)) && legendEntry("patch broken", "NaN or inf"),
    has((value) => value === 0) && legendEntry("patch zero", words.zero),
    has((value) => value === NO_GRADIENT) && legendEntry("patch absent", words.absent),
    [...UNTRAINED]
      .filter(([, { value }]) => has((each) => each === value))
      .map(([why, { kind }]) => legendEntry(`patch ${kind}`, why)),
  );
}

function highlights(layers, grid, cells) {
  const [largest, broken] = notable(cells);
  const at = ({ row, column }, where = visible(layers.names[row])) =>
    `${where}, ${describeSteps(layers, column)}`;
  // Naming one layer of many would suggest that it is the origin.
  const isBroken = (_, row) => !Number.isFinite(grid.at(broken.column, row));
  const affected = broken ? layers.names.filter(isBroken).length : 0;
  const layersHit = affected > 1 ? count(affected, "layer") : undefined;
  return [
    largest?.value > 0 && `Largest: ${number(largest.value)} in ${at(largest)}. `,
    broken && `First non-finite: ${at(broken, layersHit)}.`,
  ];
}

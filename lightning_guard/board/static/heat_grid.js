// The heat map's numbers: decoding, pooling rows to fit the screen, and colours.

export const NO_GRADIENT = -1;
/** What fills the row of a layer that has no value at all, by the reason for that. */
export const UNTRAINED = new Map([
  ["in no optimizer", { value: -2, kind: "unoptimized", rgb: [214, 95, 166] }],
  ["frozen", { value: -3, kind: "frozen", rgb: [176, 205, 232] }],
]);
export const RAMP = [
  [68, 1, 84], [70, 50, 126], [54, 92, 141], [39, 127, 142],
  [31, 161, 135], [74, 193, 109], [160, 218, 57], [253, 231, 37],
]; // viridis
const NON_FINITE = [255, 59, 48];
const ZERO = [140, 146, 156];

/** Cells are little-endian bfloat16, the upper half of a float32, column after column. */
export function decode({ cells, names, untrained }) {
  const text = atob(cells);
  const bits = new Uint32Array(text.length / 2);
  for (let index = 0; index < bits.length; index++) {
    bits[index] = (text.charCodeAt(2 * index) << 16) | (text.charCodeAt(2 * index + 1) << 24);
  }
  const values = new Float32Array(bits.buffer);
  const at = (column, row) => values[column * names.length + row];
  const columns = values.length / names.length;
  const rowOf = (row) => Array.from({ length: columns }, (_, column) => at(column, row));
  const reasons = new Map(Object.entries(untrained));
  names.forEach((name, row) => {
    const filling = UNTRAINED.get(reasons.get(name));
    if (!filling || rowOf(row).some((value) => value !== NO_GRADIENT)) return;
    for (let at = row; at < values.length; at += names.length) values[at] = filling.value;
  });
  return { columns, at, rowOf };
}

/** Share the rows out over at most `most` bands. Each cell is its band's worst row and value. */
export function pool(grid, rows, most) {
  const length = Math.min(rows.length, most);
  const edge = (band) => Math.floor((band * rows.length) / length);
  const severity = (value) => (Number.isNaN(value) ? Infinity : value);
  return Array.from({ length }, (_, band) => {
    const members = rows.slice(edge(band), edge(band + 1));
    const cells = Array.from({ length: grid.columns }, (_, column) => {
      const worse = (a, b) => (severity(grid.at(column, b)) > severity(grid.at(column, a)) ? b : a);
      const row = members.reduce(worse);
      return { row, column, value: grid.at(column, row) };
    });
    return { members, cells };
  });
}

/** Return the range of the colours. A few outliers saturate, and do not wash out the rest. */
export function colourRange(values) {
  const sorted = Float32Array.from(values.filter((value) => value > 0 && value < Infinity)).sort();
  if (!sorted.length) return [0.1, 10];
  const quantile = (share) => sorted[Math.round(share * (sorted.length - 1))];
  const low = Math.max(quantile(0), quantile(0.02) / 10);
  const high = Math.min(quantile(1), quantile(0.98) * 30);
  return high > 4 * low ? [low, high] : [low / 2, high * 2];
}

/** Return the entry of `UNTRAINED` that a cell's value stands for, if any. */
export function untrainedAs(value) {
  return value < NO_GRADIENT ? [...UNTRAINED].find(([, each]) => each.value === value) : undefined;
}

/** Return red, green, blue and alpha. */
export function colour(value, [low, high]) {
  if (value === NO_GRADIENT) return [0, 0, 0, 0];
  if (value < 0) return [...untrainedAs(value)[1].rgb, 255];
  if (!Number.isFinite(value)) return [...NON_FINITE, 255];
  if (value === 0) return [...ZERO, 255];
  const share = Math.min(Math.max(Math.log(value / low) / Math.log(high / low), 0), 1);
  const position = share * (RAMP.length - 1);
  const stop = Math.min(Math.floor(position), RAMP.length - 2);
  const blend = (from, channel) => from + (RAMP[stop + 1][channel] - from) * (position - stop);
  return [...RAMP[stop].map(blend), 255];
}

// Axes. A scale has `fraction(value)`, from 0 to 1 along it, `ticks(most)` and `label(tick)`.

import { inUnit, number, whole } from "./format.js";

export function extent(values) {
  const finite = values.filter(Number.isFinite);
  if (!finite.length) return [1, 1];
  return [finite.reduce((a, b) => Math.min(a, b)), finite.reduce((a, b) => Math.max(a, b))];
}

/** Ticks fall on round multiples of the `unit`, a size and a name such as `[60, "min"]`. */
export function linear(low, high, unit = null) {
  const size = unit ? unit[0] : 1;
  const span = high - low || size;
  return {
    fraction: (value) => (value - low) / span,
    ticks: (most) => multiples(low, low + span, roundStride((0.8 * span) / size / most) * size),
    label: (tick) => (unit && tick ? inUnit(tick, unit) : number(tick)),
  };
}

export function steps(first, last) {
  const ticks = (most) => multiples(first, last, Math.max(1, roundStride((last - first) / most)));
  return { ...linear(first, last), ticks, label: whole };
}

/** Covers the positive values with a little room. Zero lies on the lower edge. */
export function logarithmic(values) {
  const [least, most] = extent(values.filter((value) => value > 0)).map(Math.log10);
  const room = Math.max(0.08 * (most - least), 0.55 - (most - least) / 2);
  const [low, high] = [least - room, most + room];
  const ticks = (count) => {
    const stride = Math.max(1, Math.ceil((high - low) / count));
    const leading = high - low > 2.2 ? [1] : [1, 2, 5];
    return multiples(Math.floor(low), high, stride)
      .flatMap((power) => leading.map((digit) => Number(`${digit}e${power}`)))
      .filter((tick) => Math.log10(tick) >= low && Math.log10(tick) <= high);
  };
  const fraction = (value) => (value > 0 ? (Math.log10(value) - low) / (high - low) : 0);
  return { fraction, ticks, label: number };
}

/** A logarithmic axis whose ticks are the values themselves, as far as they fit. */
export function sizes(values) {
  const [low, high] = extent(values).map(Math.log2);
  const { fraction: along } = linear(low - 0.3, high + 0.3);
  const fraction = (value) => along(Math.log2(value));
  const ticks = (most) =>
    values.reduce((kept, value) => {
      const fits = !kept.length || fraction(value) - fraction(kept.at(-1)) > 0.35 / most;
      return fits ? [...kept, value] : kept;
    }, []);
  return { fraction, ticks, label: whole };
}

function roundStride(least) {
  const power = 10 ** Math.floor(Math.log10(least || 1));
  return [1, 2, 5, 10].map((digit) => digit * power).find((stride) => stride >= least);
}

function multiples(low, high, stride) {
  const first = Math.ceil(low / stride);
  const length = Math.floor(high / stride) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * stride);
}

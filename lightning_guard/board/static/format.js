// Numbers, sizes and times as people read them.

const NON_FINITE = new Map([["nan", NaN], ["inf", Infinity], ["-inf", -Infinity]]);
const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB"];

/** Undo strict JSON's spelling of non-finite numbers. Anything else but a number is `null`. */
export function toNumber(value) {
  return typeof value === "number" ? value : (NON_FINITE.get(value) ?? null);
}

/** Digits before the point are never rounded to zeros, which would pass for measured ones. */
export function number(value, digits = 3) {
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "inf" : "-inf";
  const rounded = Number(value.toPrecision(digits));
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e5);
  if (!isPlain) return rounded.toExponential().replace("+", "");
  if (Math.abs(value) >= 10 ** digits) return whole(Math.round(value));
  return (rounded || 0).toLocaleString("en-US", { maximumSignificantDigits: digits });
}

/** All the digits that a float32 is sure to hold. */
export function precise(value) {
  return number(value, 6);
}

export function whole(value) {
  return value.toLocaleString("en-US");
}

export function count(amount, singular, plural = `${singular}s`) {
  return `${whole(amount)} ${amount === 1 ? singular : plural}`;
}

/** Return the size and the name of the unit that suits an amount of bytes. */
export function byteUnit(amount) {
  const power = Math.min(Math.floor(Math.log10(Math.max(amount, 1)) / 3), BYTE_UNITS.length - 1);
  return [1000 ** power, BYTE_UNITS[power]];
}

export function timeUnit(seconds) {
  if (seconds < 180) return [1, "s"];
  if (seconds < 3 * 3600) return [60, "min"];
  return seconds < 3 * 86400 ? [3600, "h"] : [86400, "days"];
}

export function bytes(amount) {
  return inUnit(amount, byteUnit(amount), 3);
}

export function duration(seconds) {
  return inUnit(seconds, timeUnit(seconds), 2);
}

export function inUnit(amount, [size, name], digits = 5) {
  return `${number(amount / size, digits)} ${name}`;
}

/** Spell out what would be invisible or would reorder the text around it. */
export function visible(text) {
  const escape = (character) => `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`;
  return String(text).replace(/[\0-\x08\x0b-\x1f\x7f\u202a-\u202e\u2066-\u2069]/g, escape);
}

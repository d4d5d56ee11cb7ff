// Which rows of a heat map a filter's text means.

/** Return the indices of the layers whose name, or whose weight's or bias's, holds the text. */
export function matchingRows(names, filter) {
  const wanted = filter.trim().toLowerCase();
  const lowered = names.map((name) => name.toLowerCase());
  const parameters = (row) => [`${lowered[row]}.weight`, `${lowered[row]}.bias`];
  const rows = [...names.keys()];
  const named = rows.filter((row) => parameters(row).includes(wanted));
  if (named.length) return named;

  // A number matches whole, so `layers.1` leaves out `layers.10`.
  const escaped = wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const pattern = new RegExp(escaped.replace(/^\d/, "(?<!\\d)$&").replace(/\d$/, "$&(?!\\d)"));
  const starts = (row) => parameters(row).map((name) => name.search(pattern));
  // From within the layer's own name, or every layer would have an "e".
  return rows.filter((row) => starts(row).some((at) => at >= 0 && at < lowered[row].length));
}

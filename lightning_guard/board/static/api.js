// The plugin's routes.

const latest = new Map();

/** Fetch JSON. An unchanged answer is the same object as before, so nothing is drawn twice. */
export async function get(route, run) {
  const url = run === undefined ? route : `${route}?${new URLSearchParams({ name: run })}`;
  const response = await fetch(url).catch(() => {
    throw new Error("TensorBoard does not answer. This is the last data that it sent.");
  });
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  if (latest.get(route)?.text !== text) latest.set(route, { text, value: JSON.parse(text) });
  return latest.get(route).value;
}

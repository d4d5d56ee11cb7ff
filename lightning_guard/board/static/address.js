// What is chosen, kept in the page's address so that it survives a reload and can be linked.

// TensorBoard's hash reads `#tab&key=value`, and it keeps the keys that it does not know.
const host = window.frameElement?.ownerDocument.defaultView ?? window;
const PREFIX = "guard.";

/** Return a key's value, or the empty string. */
export function recall(key) {
  return new URLSearchParams(host.location.hash.slice(1)).get(PREFIX + key) ?? "";
}

/** Set some keys, without a new entry in the history. An empty value removes its key. */
export function remember(values) {
  let parts = host.location.hash.slice(1).split("&").filter(Boolean);
  try {
    for (const [key, value] of Object.entries(values)) {
      parts = parts.filter((part) => !part.startsWith(`${PREFIX}${key}=`));
      if (value) parts.push(`${PREFIX}${key}=${encodeURIComponent(value)}`);
    }
    const address = new URL(host.location.href);
    address.hash = parts.join("&");
    host.history.replaceState(host.history.state, "", address);
  } catch {
    // A sandboxed page may not change its address, and works without.
  }
}

/** Follow a link that is opened in this page, and the browser's Back button. */
export function onNavigation(listener) {
  host.addEventListener("hashchange", listener);
}

// Follows TensorBoard's light or dark setting, which it shows only as a class on its own body.
// A saved page follows the system's.

export function followTheme() {
  const host = window.frameElement?.ownerDocument.body;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    const isDark = host ? host.classList.contains("dark-mode") : system.matches;
    document.documentElement.classList.toggle("dark", isDark);
  };
  if (host) new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  else system.addEventListener("change", apply);
  apply();
}

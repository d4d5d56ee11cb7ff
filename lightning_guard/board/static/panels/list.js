// Every finding in order of time, as buttons.

import { html } from "../dom.js";
import { CHECKS, headline, icon, identify, prose, stepOf, tone } from "../findings.js";
import { earlierBadge } from "../panel.js";

export function drawList(findings, choose) {
  const title = ({ check }) => CHECKS[check]?.title ?? check;
  const entry = (finding) =>
    html(
      "button",
      { "data-findings": identify(finding), onclick: () => choose(finding) },
      icon(tone(finding)),
      html("strong", {}, headline(finding), finding.earlier && earlierBadge()),
      html("span", { class: "step" }, stepOf(finding)),
      html("span", { class: "about" }, `${title(finding)} · `, prose(finding.summary)),
    );
  return html("div", { class: "entries" }, findings.map(entry));
}

/** Scroll the list alone: `scrollIntoView` would move the page from under the pointer. */
export function scrollToChosen(list) {
  const entry = list.querySelector("[aria-pressed=true]")?.getBoundingClientRect();
  if (!entry) return;
  const { top, bottom } = list.getBoundingClientRect();
  list.scrollTop += Math.min(entry.top - top, Math.max(entry.bottom - bottom, 0));
}

/** Highlight the list entry and the timeline marker that stand for the chosen finding. */
export function markChosen(root, chosen) {
  const id = chosen && identify(chosen);
  for (const element of root.querySelectorAll("[data-findings]")) {
    element.setAttribute("aria-pressed", element.dataset.findings.split("\n").includes(id));
  }
}

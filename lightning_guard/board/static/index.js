// The Guard tab: keeps the dashboard fed with the chosen run.

import { onNavigation, recall, remember } from "./address.js";
import { get } from "./api.js";
import { dashboard, followAddress, showRun } from "./dashboard.js";
import { code, emptyState, html, replace } from "./dom.js";
import { RunMenu } from "./run_menu.js";
import { RunTable } from "./run_table.js";
import { followTheme } from "./theme.js";
import { tooltip } from "./tooltip.js";

const REFRESH_MILLISECONDS = 3000;
const VIEWS = ["run", "layers", "updates"];

const state = { run: recall("run"), guarded: [], unguarded: [], requests: 0 };
const [menu, table] = [new RunMenu(chooseRun), new RunTable(chooseRun)];
const problem = html("p", { id: "problem", role: "alert", hidden: "" });
const welcome = html("div", { id: "welcome", class: "card", hidden: "" });

export function render() {
  followTheme();
  const href = new URL("style.css", import.meta.url);
  document.head.append(html("link", { rel: "stylesheet", href, onload: poll }));
  document.body.append(problem, table.element, menu.element, welcome, dashboard, tooltip);
  table.element.addEventListener("toggle", refresh);
  onNavigation(() => changeRun(recall("run")));
}

async function poll() {
  const isWatched = !document.hidden && window.innerHeight > 0;
  if (isWatched) await refresh();
  setTimeout(poll, isWatched ? REFRESH_MILLISECONDS : REFRESH_MILLISECONDS / 10);
}

function chooseRun(run) {
  remember({ run, finding: "" });
  changeRun(run);
}

function changeRun(run) {
  if (run !== state.run) showRun(null);
  state.run = run;
  menu.show(run, state.guarded, state.unguarded);
  followAddress();
  refresh();
}

async function refresh() {
  const request = ++state.requests;
  const isOutdated = () => request !== state.requests; // another run was chosen meanwhile
  try {
    const [guarded, unguarded] = await Promise.all([get("runs"), get("unguarded")]);
    if (isOutdated()) return;
    listRuns(guarded, unguarded.filter((run) => !guarded.includes(run)));
    const wanted = guarded.includes(state.run) ? VIEWS : [];
    const views = await Promise.all(wanted.map(async (view) => [view, await get(view, state.run)]));
    if (isOutdated()) return;
    problem.hidden = true;
    showRun(views.length ? Object.fromEntries(views) : null);
    if (table.isOpen) table.show(await get("verdicts"), state.run);
  } catch (error) {
    if (isOutdated()) return;
    replace(problem, error.message);
    problem.hidden = false;
  }
}

/** A run that is not there is never replaced by another, whose verdict would pass for its own. */
function listRuns(guarded, unguarded) {
  if (!state.run && guarded.length) remember({ run: (state.run = guarded[0]) });
  Object.assign(state, { guarded, unguarded });
  menu.show(state.run, guarded, unguarded);
  table.showCount(guarded.length);
  dashboard.hidden = !guarded.includes(state.run);
  welcome.hidden = !dashboard.hidden;
  const [title, ...advice] = absence();
  const isSaid = welcome.querySelector("strong")?.textContent === title;
  if (!isSaid) replace(welcome, emptyState(title, advice));
}

function absence() {
  const [trainer, logger] = ["Trainer(callbacks=[Guard()])", "TensorBoardLogger"].map(code);
  const how = ["Train with ", trainer, " and a ", logger];
  if (!state.run) {
    const soon = ", which is Lightning's default. This page fills in once the run starts.";
    return ["No guarded run in this log directory yet", how, soon];
  }
  if (state.unguarded.includes(state.run)) {
    return ["This run was not guarded", "Nothing was checked, so there is no verdict. ", how, "."];
  }
  const advice = "It shows here as soon as TensorBoard has read it. The menu has the other runs.";
  return ["TensorBoard has no run of this name", advice];
}

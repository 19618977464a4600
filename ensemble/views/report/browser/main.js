// Starts the page.

function listSections() {
  for (const section of document.querySelectorAll("main > section:not([hidden])")) {
    byId("contents").append(element("a", { href: `#${section.id}` }, section.querySelector("h2").textContent));
  }
}

/** Answers the links and buttons that came with the page. A link must not take the choices out of the address. */
function answerClick(event) {
  const target = event.target.closest("a, button");
  const { task, attempt, entry, selection } = target?.dataset ?? {};
  if (task) showTask(Number(task), attemptsOf(Number(task))[attempt - 1]);
  if (entry) listOnly({ entry });
  if (selection) listOnly({ list: selection });
  if (target?.hash) {
    event.preventDefault();
    goTo(byId(target.hash.slice(1)));
  }
}

function restore() {
  if (results) restoreResults();
  restoreTaskList();
  restoreTask();
}

if (HAS_NODES) startTimeline();
if (results) startResults();
startTaskList();
startTaskDialog();
listSections();
restore();
document.onclick = answerClick;
window.onhashchange = () => {
  restore();
  if (results && !byId("figure").hidden) drawPlot();
};

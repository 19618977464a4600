// The dialog with one task's facts, and with the output and the placement of one of its attempts.

const MOST_ATTEMPTS_LISTED = 10;

function showTask(task, attempt = lastAttempt[task], row = -1) {
  const dialog = byId("task");
  const close = element("button", { autofocus: true, onclick: closeTask }, "Close");
  const isPlaced = attempt >= 0 && attempts.place[attempt].length > 0;
  const zoom = isPlaced ? element("button", { onclick: () => (closeTask(), zoomTo(attempt)) }, "Show on the timeline") : null;
  const state = element("span", { className: `tag ${stateOf(task)}` }, stateOf(task));
  const title = element("h2", { id: "task-title" }, `${pathOf(task)} `, state);
  const facts = [...factsOf(task), ...attemptLines(task, attempt), ...factsOfAttempt(attempt), ...filesOf(task)];
  dialog.replaceChildren(
    element(
      "div",
      {},
      element("div", { className: "heading" }, title, element("span", { className: "controls" }, zoom, close)),
      element("dl", {}, ...facts.flatMap(([name, ...value]) => [element("dt", {}, name), element("dd", {}, ...value)])),
      ...outputBlocks(attempt),
      isPlaced ? placement(attempt, row) : null,
    ),
  );
  if (dialog.open) (dialog.querySelector("[aria-current]") ?? close).focus();
  else dialog.showModal();
  view.selected = attempt;
  if (HAS_NODES) drawOutline();
  const position = attempt === lastAttempt[task] ? null : attemptsOf(task).indexOf(attempt) + 1;
  keepInAddress({ task: tasks.uid[task], replaced: tasks.replaced[task]?.[0] ?? null, attempt: position });
}

function closeTask() {
  byId("task").close();
  keepInAddress({ task: null, replaced: null, attempt: null });
}

/** Opens the task that the address names, or closes the open one if it names none. */
function restoreTask() {
  const [uid, replaced] = [fromAddress("task"), Number(fromAddress("replaced"))];
  const task = tasks.uid.findIndex((each, at) => each === uid && (tasks.replaced[at]?.[0] ?? 0) === replaced);
  if (task < 0) byId("task").close();
  else showTask(task, attemptsOf(task)[Number(fromAddress("attempt")) - 1]);
}

function startTaskDialog() {
  const dialog = byId("task");
  dialog.oncancel = closeTask;
  // A click on the backdrop would also come from a selection of text that ends there.
  dialog.onmousedown = (event) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    const isInside = left <= event.clientX && event.clientX <= right && top <= event.clientY && event.clientY <= bottom;
    if (isInside || event.target !== dialog) return;
    event.preventDefault();
    closeTask();
  };
}

function factsOf(task) {
  const [values, found] = resultsOf(task);
  return [
    ["Cause", causes[tasks.cause[task]]],
    ["Replaced", tasks.replaced[task] && `${tasks.states[tasks.state[task]]} before that; ${tasks.replaced[task][1]}`],
    ["Values", values],
    ["Results", found],
    ["Why it ran", tasks.reasons[tasks.why[task]]],
  ].filter(([, text]) => text);
}

function attemptLines(task, shown) {
  const all = attemptsOf(task);
  return all.flatMap((attempt, position) => {
    if (all.length < 2 || (position < all.length - MOST_ATTEMPTS_LISTED && position && attempt !== shown)) return [];
    const outcome = `${endingOf(attempt)}, ${duration(secondsOf(attempt))} on ${whereIs(attempt)}${inJob(attempt)}`;
    const head =
      attempt === shown
        ? element("b", { ariaCurrent: "true", tabIndex: -1 }, outcome)
        : link(outcome, () => showTask(task, attempt));
    return [[`Attempt ${position + 1}`, head, element("div", { className: "note" }, causes[attempts.cause[attempt]])]];
  });
}

function factsOfAttempt(attempt) {
  if (attempt < 0) return [["Started", "never"]];
  const job = jobs[attempts.job[attempt]];
  const started = timeOfDay(job.unix + attempts.start[attempt] - job.start);
  const verb = endingOf(attempt) === "running" ? "has run" : "ran";
  const isPinned = job.pins && !attempts.unpinned[attempt];
  const facts = [
    ["Started", `${started}${inJob(attempt)}, and ${verb} for ${duration(secondsOf(attempt))}`],
    ["Held", holdingOf(attempt) + (isPinned ? "" : "; not pinned, so the drawing is only the plan")],
  ];
  if (coresUsedBy(attempt) === null) return facts;
  const memory = `${number(attempts.memory[attempt])} MB in its largest process`;
  return [...facts, ["Used", `${count(coresUsedBy(attempt), "core")} on average; ${memory}`]];
}

function filesOf(task) {
  const sandbox = tasks.sandbox[task] ?? (tasks.logged[task] ? null : `${session.shared}/${tasks.uid[task]}`);
  const uid = /^[\w.-]+$/.test(tasks.uid[task]) ? tasks.uid[task] : `'${tasks.uid[task].replaceAll("'", "'\\''")}'`;
  const command = ["More", element("code", {}, `ensemble inspect ${session.handle} ${uid}`)];
  return sandbox && lastAttempt[task] >= 0 ? [["Sandbox", element("code", {}, sandbox)], command] : [command];
}

function outputBlocks(attempt) {
  if (attempt < 0) return [];
  const streams = outputs[outputOf[attempt]];
  if (streams?.length) {
    return streams.flatMap(([name, text]) => [element("h3", {}, `The end of its ${name}`), element("pre", {}, text)]);
  }
  if (streams) return [note("No output of this attempt was found.")];
  if (endingOf(attempt) !== "failed") return [];
  const where = tasks.logged[attempts.task[attempt]] ? "in its node's log" : "in the sandbox";
  return [note(`Too many attempts failed for the report to hold the output of all. That of this one is ${where}.`)];
}

// The table of all tasks, and what narrows it.

const ofLastAttempt = (valueOf) => (task) => (lastAttempt[task] < 0 ? null : valueOf(lastAttempt[task]));
const figureColumn = (title, value) => ({ title, value, isFigure: true, cell: (_, figure) => number(figure) });
const TASK_COLUMNS = [
  { title: "Task", value: pathOf, cell: (task, path) => link(path, () => showTask(task)) },
  { title: "State", value: stateOf, className: stateOf },
  { title: "Where", value: ofLastAttempt(whereIs) },
  figureColumn("Attempts", (task) => attemptsOf(task).length),
  { title: "Time", value: ofLastAttempt(secondsOf), isFigure: true, cell: (_, seconds) => duration(seconds) },
  figureColumn("Cores held", ofLastAttempt((attempt) => held.cores[attempt])),
  figureColumn("Cores used", ofLastAttempt(coresUsedBy)),
  ...(mostOf("gpus") ? [figureColumn("GPUs", ofLastAttempt((attempt) => held.gpus[attempt] || null))] : []),
  figureColumn("Peak MB", ofLastAttempt((attempt) => attempts.memory[attempt])),
];

/** Narrows the table to what the address says. Without an order, failed tasks come first. */
function listTasks() {
  const [title, chosen] = selections[Number(fromAddress("list") ?? NaN)] ?? [];
  const [entry, state] = [byId("entry").value, byId("state").value];
  const matches = searchFor(byId("search").value);
  const found = (chosen ?? tasks.uid.map((_, task) => task)).filter(
    (task) => (!state || stateOf(task) === state) && (!entry || tasks.entry[task] === Number(entry)) && matches(task),
  );
  byId("selection").hidden = !chosen;
  byId("selection").textContent = `Only: ${title} \u2715`;
  const isFailed = (task) => stateOf(task) === "FAILED";
  showTable(byId("list"), TASK_COLUMNS, found.filter(isFailed).concat(found.filter((task) => !isFailed(task))), "sort");
}

function restoreTaskList() {
  byId("search").value = fromAddress("search") ?? "";
  const states = [...new Set(tasks.uid.map((_, task) => stateOf(task)))];
  offer(byId("state"), [["", "any state"], ...states.map((state) => [state, state])], fromAddress("state"), "");
  const names = entries.map(({ name }, entry) => [String(entry), name]);
  offer(byId("entry"), [["", "any entry"], ...names], fromAddress("entry"), "");
  listTasks();
}

/** Goes to the table, narrowed by nothing but `values`. */
function listOnly(values) {
  keepInAddress({ search: null, state: null, entry: null, list: null, ...values });
  restoreTaskList();
  goTo(byId("tasks"));
}

function startTaskList() {
  byId("tasks").hidden = false;
  for (const name of ["search", "entry", "state"]) {
    byId(name)[name === "search" ? "oninput" : "onchange"] = () => {
      keepInAddress({ [name]: byId(name).value || null });
      listTasks();
    };
  }
  byId("selection").onclick = () => listOnly({});
}

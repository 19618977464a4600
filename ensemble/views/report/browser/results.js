// The section of results: what can be chosen for the plot, what its note says, and the table.

const CHOICES = { of: "plot-of", y: "plot-y", x: "plot-x", colour: "plot-colour" };
const RESULT_ROWS = results ? results.tasks.map((_, row) => row) : [];

/** A number with at most so many digits. Whole numbers have all of theirs, and so do the results in a task's dialog. */
function resultText(value, digits = 10) {
  if (typeof value !== "number" || Number.isSafeInteger(value)) return String(value);
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e10 ? rounded.toExponential() : String(rounded);
}

/** A task's sweep values and its results, each as one line. */
function resultsOf(task) {
  const row = results ? results.tasks.indexOf(task) : -1;
  if (row < 0) return ["", ""];
  const line = (pairs) => pairs.filter(([, text]) => text != null).map((pair) => pair.join(" = ")).join(", ");
  return [
    line(results.inputs.map(({ name, levels, codes }) => [name, levels[codes[row]]])),
    line(results.outputs.slice(0, -1).map(({ name, cells }) => [name, cells[row]])),
  ];
}

/** Fills the choices from the address, or else with a guess. Returns the rows, and the columns that these have. */
function offerChoices() {
  const present = [...new Set(results.tasks.map((task) => tasks.entry[task]))];
  const named = present.map((entry) => [String(entry), entries[entry].name]);
  const all = present.length > 1 || results.firstEntry < 0 ? [["-1", "all entries"]] : [];
  offer(byId("plot-of"), [...named, ...all], fromAddress("of"), String(results.firstEntry));
  const entry = Number(byId("plot-of").value);
  const rows = RESULT_ROWS.filter((row) => entry < 0 || tasks.entry[results.tasks[row]] === entry);
  const inputs = results.inputs.filter(({ codes }) => rows.some((row) => codes[row] >= 0));
  const outputs = results.outputs.filter(({ cells }) => rows.some((row) => cells[row] !== null));
  const sizes = new Map(inputs.map((column) => [column, new Set(rows.map((row) => column.codes[row])).size]));
  const varied = inputs.filter((column) => sizes.get(column) > 1).sort((a, b) => sizes.get(b) - sizes.get(a));
  const telling = varied.filter((column) => !column.isRepeat);
  const options = (columns) => columns.map(({ name }) => [name, name]);
  const y = outputs.find(({ cells }) => rows.some((row) => typeof cells[row] === "number")) ?? outputs[0];
  offer(byId("plot-y"), options(outputs), fromAddress("y"), y?.name);
  const x = telling.find((column) => column.numbers) ?? telling[0] ?? varied[0] ?? inputs[0];
  offer(byId("plot-x"), options(inputs), fromAddress("x"), x?.name);
  const second = telling.find((column) => column.name !== byId("plot-x").value && sizes.get(column) < rows.length);
  offer(byId("plot-colour"), [["", "nothing"], ...options(inputs)], fromAddress("colour"), second?.name ?? "");
  return { rows, inputs, outputs };
}

function plotNote(rows) {
  const { points, groups } = plot;
  const sizes = groups.map((group) => group.points.length);
  const [fewest, most] = [sizes.reduce((a, b) => Math.min(a, b), Infinity), sizes.reduce((a, b) => Math.max(a, b), 0)];
  const sentences = ["A dot is a task, and opens it."];
  if (most > 1) {
    const differing = differingIn(groups);
    const noun = differing.every((column) => column.isRepeat) ? "repeats" : "tasks";
    const how = differing.length ? `, which differ in ${differing.map((column) => column.name).join(" and ")}` : "";
    const size = `${fewest < most ? `up to ` : ""}${number(most)} ${noun}${how}`;
    sentences.push(plot.hasMeans ? `A bar is the mean and the standard deviation of ${size}.` : `Side by side are ${size}.`);
  }
  if (points.length < rows.length) {
    const what = plot.isLog.x || plot.isLog.y ? "a value above 0" : "a value";
    sentences.push(`Left out: ${count(rows.length - points.length, "task")} not done, or without ${what}.`);
  }
  return sentences.join(" ");
}

function setUpPlot({ rows, inputs, outputs }) {
  const chosen = (columns, id) => columns.find((column) => column.name === byId(id).value) ?? null;
  const xs = inputPlaces(chosen(inputs, "plot-x"), rows);
  const ys = outputPlaces(chosen(outputs, "plot-y"), rows);
  const isLog = {};
  for (const [axis, places] of Object.entries({ x: xs, y: ys })) {
    byId(`log-${axis}`).disabled = Boolean(places.names);
    byId(`log-${axis}`).checked = isLog[axis] = !places.names && fromAddress(`log-${axis}`) !== null;
  }
  const colours = chosen(inputs, "plot-colour");
  Object.assign(plot, { xs, ys, colours, isLog }, pointsOf(rows, xs, ys, colours, isLog));
  plot.series = [...new Set(plot.groups.map((group) => group.series))].sort((a, b) => a - b);
  plot.hasMeans = !ys.names && plot.groups.length <= MOST_MEANS;
  byId("plot-note").textContent = plotNote(rows);
}

function showResultTable({ rows, inputs, outputs }) {
  const taskIn = (row) => results.tasks[row];
  const columns = [
    { title: "Task", value: (row) => pathOf(taskIn(row)), cell: (row, path) => link(path, () => showTask(taskIn(row))) },
    { title: "State", value: (row) => stateOf(taskIn(row)), className: (row) => stateOf(taskIn(row)) },
    ...inputs.map(({ name, levels, numbers, codes }) => ({
      title: name,
      value: (row) => (numbers ?? levels)[codes[row]] ?? null,
      cell: (row) => levels[codes[row]],
      isFigure: Boolean(numbers),
    })),
    ...outputs.map(({ name, cells }) => ({
      title: name,
      value: (row) => cells[row],
      cell: (row) => resultText(cells[row]),
      isFigure: rows.some((row) => typeof cells[row] === "number"),
    })),
  ];
  showTable(byId("result-table"), columns, rows, "result-sort");
  const more = results.columnsLeftOut ? ` and ${count(results.columnsLeftOut, "more column")}` : "";
  const command = element("code", {}, `ensemble results ${session.handle} --csv`);
  byId("result-table").append(note("To export this table", more, " with all digits: ", command));
}

function restoreResults() {
  const chosen = offerChoices();
  byId("figure").hidden = !chosen.inputs.length || !chosen.outputs.length;
  if (!byId("figure").hidden) setUpPlot(chosen);
  showResultTable(chosen);
}

function startResults() {
  const change = (values) => {
    keepInAddress(values);
    restoreResults();
    if (!byId("figure").hidden) drawPlot();
  };
  byId("results").hidden = false;
  for (const [name, id] of Object.entries(CHOICES)) byId(id).onchange = () => change({ [name]: byId(id).value });
  for (const id of ["log-x", "log-y"]) byId(id).onchange = () => change({ [id]: byId(id).checked ? "on" : null });
  startPlot();
}

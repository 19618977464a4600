// Turns rows of the table of results into the plot's points, and into groups of repeats.

/** Gives each row's place on an axis: its number, or among names the position of its own. It is null without one. */
function inputPlaces(column, rows) {
  const codes = [...new Set(rows.map((row) => column.codes[row]))].filter((code) => code >= 0).sort((a, b) => a - b);
  const places = new Map(codes.map((code, position) => [code, column.numbers?.[code] ?? position]));
  return {
    title: column.name,
    names: column.numbers ? null : codes.map((code) => column.levels[code]),
    marks: codes.map((code) => [places.get(code), column.levels[code]]),
    of: (row) => places.get(column.codes[row]) ?? null,
  };
}

/** Does the same for a result. Among numbers, text such as "nan" has no place. */
function outputPlaces(column, rows) {
  const cells = rows.map((row) => column.cells[row]).filter((cell) => cell !== null);
  if (!cells.length || cells.some((cell) => typeof cell === "number")) {
    const of = (row) => (typeof column.cells[row] === "number" ? column.cells[row] : null);
    return { title: column.name, names: null, marks: [], of };
  }
  const names = [...new Set(cells)].sort(inTextOrder);
  const places = new Map(names.map((name, position) => [name, position]));
  return { title: column.name, names, marks: [], of: (row) => places.get(column.cells[row]) ?? null };
}

/**
 * Returns the points in order from left to right, and their groups, each with its mean and its standard deviation.
 * A group is the tasks of one entry that have the same place on the x axis and the same colour.
 */
function pointsOf(rows, xs, ys, colours, isLog) {
  const points = [];
  for (const row of rows) {
    const [x, y] = [xs.of(row), ys.of(row)];
    if (stateOf(results.tasks[row]) !== "DONE") continue;
    if (x === null || y === null || (isLog.x && x <= 0) || (isLog.y && y <= 0)) continue;
    points.push({ row, x, y, series: colours ? colours.codes[row] : 0 });
  }
  points.sort((a, b) => a.x - b.x || a.series - b.series || a.y - b.y);
  const groups = new Map();
  for (const point of points) {
    const entry = tasks.entry[results.tasks[point.row]];
    const key = `${point.x} ${point.series} ${entry}`;
    if (!groups.has(key)) groups.set(key, { x: point.x, series: point.series, entry, points: [] });
    (point.group = groups.get(key)).points.push(point);
  }
  for (const group of groups.values()) {
    const size = group.points.length;
    const sumOf = (term) => group.points.reduce((sum, point) => sum + term(point.y), 0);
    group.mean = sumOf((y) => y) / size;
    group.deviation = size > 1 ? Math.sqrt(sumOf((y) => (y - group.mean) ** 2) / (size - 1)) : 0;
  }
  return { points, groups: [...groups.values()] };
}

/** The columns in which the tasks of some group differ. */
function differingIn(groups) {
  const differs = ({ codes }, { points }) => points.some((point) => codes[point.row] !== codes[points[0].row]);
  return results.inputs.filter((column) => groups.some((group) => differs(column, group)));
}

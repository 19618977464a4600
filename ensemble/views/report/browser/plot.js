// Draws the plot of results, and finds the point that the mouse or the keyboard means.

const SERIES_COLOURS = 8;
const MOST_MEANS = 2000;

/** What is plotted: `xs`, `ys`, `colours`, `isLog`, `series`, `points` and `groups`, and the `chosen` point's index. */
const plot = { points: [], chosen: -1 };

function rampAt(share) {
  const [from, to] = (share < 0.5 ? ["ramp0", "ramp1"] : ["ramp1", "ramp2"]).map((name) => shaded(colour(name), 0));
  const part = share < 0.5 ? 2 * share : 2 * share - 1;
  return `rgb(${from.map((channel, at) => Math.round(channel + part * (to[at] - channel)))})`;
}

/** Returns the colour of each series, and fills the legend. Many numbers get a ramp, and many names repeat colours. */
function paintSeries() {
  const { colours, series } = plot;
  const named = series.filter((code) => code >= 0);
  const paints = new Map(named.map((code, at) => [code, colour(`series${at % SERIES_COLOURS}`)]));
  let keys = named.slice(0, SERIES_COLOURS).map((code) => legendKey(paints.get(code), colours?.levels[code] ?? ""));
  if (named.length > SERIES_COLOURS && colours.numbers) {
    const [low, high] = [named[0], named.at(-1)].map((code) => colours.numbers[code]);
    const ramp = Array.from({ length: 65 }, (_, at) => rampAt(at / 64));
    for (const code of named) paints.set(code, ramp[Math.round((64 * (colours.numbers[code] - low)) / (high - low || 1))]);
    const key = element("i", { className: "key ramp" });
    keys = [element("span", {}, colours.levels[named[0]], key, colours.levels[named.at(-1)])];
  } else if (named.length > SERIES_COLOURS) {
    keys.push(`and ${number(named.length - SERIES_COLOURS)} more, whose colours repeat these`);
  }
  if (series.includes(-1)) keys.push(legendKey(colour("soft"), "none"));
  byId("plot-legend").replaceChildren(...(colours ? [element("b", {}, colours.name), ...keys] : []));
  return paints.set(-1, colour("soft"));
}

function fitted(pen, text, width) {
  let size = Math.min(text.length, 60);
  while (size > 4 && pen.measureText(shorten(text, size)).width > width) size--;
  return shorten(text, size);
}

/** Draws the grid and the axes, and returns the functions that place values on the canvas. */
function drawFrame({ pen, width, height }) {
  const { xs, ys, isLog, points, groups } = plot;
  const spread = plot.hasMeans ? groups.flatMap(({ mean, deviation }) => [mean - deviation, mean + deviation]) : [];
  const heights = points.map((point) => point.y).concat(spread.filter((value) => value > 0 || !isLog.y));
  const up = scaleOf(ys, heights, isLog.y, Math.floor(height / 42));
  const widest = up.ticks.reduce((most, [, text]) => Math.max(most, pen.measureText(text).width), 0);
  const [left, right, top, bottom] = [Math.min(widest, width / 4) + 32, width - 8, 6, height - 42];
  const across = scaleOf(xs, points.map((point) => point.x), isLog.x, Math.max(4, Math.floor((right - left) / 80)));
  const x = (value) => left + across.share(value) * (right - left);
  const y = (value) => bottom - Math.max(0, up.share(value) || 0) * (bottom - top);
  for (const [value, text] of up.ticks) {
    pen.fillStyle = colour("idle");
    pen.fillRect(left, Math.round(y(value)), right - left, 1);
    label(pen, fitted(pen, text, left - 30), left - 6, y(value), "right");
  }
  for (const [value, text] of across.ticks) {
    label(pen, fitted(pen, text, (right - left) / across.ticks.length - 4), x(value), bottom + 14, "center");
    pen.fillRect(Math.round(x(value)), bottom, 1, 4);
  }
  pen.fillStyle = colour("soft");
  pen.fillRect(left, bottom, right - left, 1);
  pen.fillRect(left, top, 1, bottom - top);
  pen.font = pen.font.replace("11px", "13px");
  pen.fillStyle = colour("ink");
  pen.textAlign = "center";
  pen.fillText(fitted(pen, xs.title, right - left), (left + right) / 2, height - 8);
  pen.save();
  pen.rotate(-Math.PI / 2);
  pen.fillText(fitted(pen, ys.title, bottom - top), -(top + bottom) / 2, 8);
  pen.restore();
  return { x, y, slot: xs.names ? (right - left) / xs.names.length : 0 };
}

function drawMeans(pen, paints, leftOf, y, room) {
  const { groups, series, xs } = plot;
  const isOneEntry = groups.every((group) => group.entry === groups[0].entry);
  for (const code of isOneEntry && !xs.names && series.length <= 3 * SERIES_COLOURS ? series : []) {
    const own = groups.filter((group) => group.series === code);
    pen.beginPath();
    for (const group of own.length <= 200 ? own : []) pen.lineTo(leftOf(group), y(group.mean));
    Object.assign(pen, { strokeStyle: paints.get(code), lineWidth: 1.3 }).stroke();
  }
  for (const group of groups.filter((each) => each.points.length > 1)) {
    const [left, upper, lower] = [leftOf(group), y(group.mean + group.deviation), y(group.mean - group.deviation)];
    pen.fillStyle = plot.points.length > 1000 ? colour("ink") : paints.get(group.series);
    pen.fillRect(left - 0.75, upper, 1.5, lower - upper);
    const half = Math.max(2, Math.min(7, room / 2));
    pen.fillRect(left - half, y(group.mean) - 1.25, 2 * half, 2.5);
    for (const end of [upper, lower]) pen.fillRect(left - half / 2, end - 0.5, half, 1);
  }
}

function drawPlot() {
  const chart = prepare(byId("plot"));
  const { pen } = chart;
  const { points, groups, series } = plot;
  const paints = paintSeries();
  choosePoint(-1);
  if (!points.length) return label(pen, "No task has both values.", chart.width / 2, chart.height / 2, "center");
  const { x, y, slot } = drawFrame(chart);
  // Among names the series stand side by side, and a few repeats always do, so that none hides another.
  const apart = series.length <= SERIES_COLOURS ? Math.min(36, (0.8 * slot) / series.length) : 0;
  const leftOf = (group) => x(group.x) + (apart && apart * (series.indexOf(group.series) - (series.length - 1) / 2));
  // No dot may stray so far that it seems to have the next value.
  const gaps = groups.slice(1).map((group, at) => x(group.x) - x(groups[at].x) || Infinity);
  const room = 0.8 * (apart || gaps.reduce((a, b) => Math.min(a, b), Infinity));
  const radius = points.length > 3000 ? 1.2 : points.length > 300 ? 2.5 : 3.5;
  for (const group of groups) {
    const size = group.points.length;
    const breadth = Math.min(7 * (size - 1), 28, room);
    pen.fillStyle = paints.get(group.series);
    pen.globalAlpha = size > 1 ? 0.5 : 0.9;
    const inOrder = [...group.points].sort((a, b) => a.row - b.row);
    inOrder.forEach((point, at) => {
      point.left = leftOf(group) + (size > 1 ? breadth * (at / (size - 1) - 0.5) : 0);
      point.top = y(point.y);
      if (radius < 2) return pen.fillRect(point.left - radius, point.top - radius, 2 * radius, 2 * radius);
      pen.beginPath();
      pen.arc(point.left, point.top, radius, 0, 2 * Math.PI);
      pen.fill();
    });
  }
  pen.globalAlpha = 1;
  if (plot.hasMeans) drawMeans(pen, paints, leftOf, y, room);
}

/** The index of the nearest point within a finger's reach, or -1. */
function pointAt(left, top) {
  let [best, nearest] = [-1, 16];
  plot.points.forEach((point, at) => {
    const distance = Math.hypot(point.left - left, point.top - top);
    if (distance < nearest) [best, nearest] = [at, distance];
  });
  return best;
}

function choosePoint(at) {
  const point = plot.points[at];
  plot.chosen = point ? at : -1;
  byId("ring").hidden = byId("plot-tip").hidden = !point;
  byId("plot").style.cursor = point ? "pointer" : "";
  if (!point) return;
  const task = results.tasks[point.row];
  const { points, mean, deviation } = point.group;
  const [average, spread] = [resultText(mean, 7), resultText(deviation, 2)];
  const ofGroup = points.length > 1 && !plot.ys.names ? `mean of ${number(points.length)}: ${average} \u00b1 ${spread}` : "";
  const value = `${plot.ys.title} = ${plot.ys.names?.[point.y] ?? resultText(point.y)}`;
  byId("ring").style.cssText = `left:${point.left}px;top:${point.top}px`;
  showTip(byId("plot-tip"), point.left, point.top, pathOf(task), resultsOf(task)[0], value, ofGroup);
}

function startPlot() {
  const canvas = byId("plot");
  const open = () => plot.chosen >= 0 && showTask(results.tasks[plot.points[plot.chosen].row]);
  const move = (by) => choosePoint(Math.max(0, Math.min(plot.chosen + by, plot.points.length - 1)));
  const toNextGroup = (by) => {
    const from = plot.points[plot.chosen]?.group;
    let at = plot.chosen + by;
    while (from && plot.points[at]?.group === from) at += by;
    move(at - plot.chosen);
  };
  canvas.onpointermove = (event) => choosePoint(pointAt(event.offsetX, event.offsetY));
  canvas.onclick = (event) => (canvas.onpointermove(event), open());
  canvas.onpointerleave = canvas.onblur = () => (byId("ring").hidden = byId("plot-tip").hidden = true);
  onKeys(canvas, {
    ArrowLeft: () => toNextGroup(-1),
    ArrowRight: () => toNextGroup(1),
    ArrowDown: () => move(-1),
    ArrowUp: () => move(1),
    Enter: open,
    Escape: () => choosePoint(-1),
  });
  drawWhenNeeded(canvas, () => byId("figure").hidden || drawPlot());
}

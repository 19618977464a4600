// Starts the timeline, and answers the mouse and the keyboard there.

function drawCharts() {
  drawLanes();
  drawTimeline();
  drawUsage("cores");
  drawUsage("gpus");
  drawAxis();
  // A button that is disabled would drop the keyboard's focus.
  byId("reset").ariaDisabled = view.from === 0 && view.to === LENGTH && view.top === 0 && view.bottom === ROWS;
}

function zoom(from, to, top, bottom) {
  view.from = Math.max(0, Math.min(from, LENGTH - 0.001));
  view.to = Math.min(LENGTH, Math.max(to, view.from + 0.005));
  view.top = Math.max(0, Math.min(Math.floor(top), ROWS - 1));
  view.bottom = Math.min(ROWS, Math.max(Math.ceil(bottom), view.top + 1));
  byId("tip").hidden = true;
  drawCharts();
}

function middleOf(attempt) {
  return (attempts.start[attempt] + attempts.end[attempt]) / 2;
}

/** Zooms around the chosen task, or else the middle. With a `factor` of 1, that only moves the view. */
function zoomBy(factor) {
  const isChosen = view.selected >= 0 && attempts.place[view.selected].length;
  const time = isChosen ? middleOf(view.selected) : (view.from + view.to) / 2;
  const row = isChosen ? attempts.place[view.selected][0] : (view.top + view.bottom) / 2;
  const seconds = Math.min(LENGTH, factor * (view.to - view.from));
  const rows = Math.min(ROWS, Math.max(Math.round(factor * (view.bottom - view.top)), Math.min(4, view.bottom - view.top)));
  const from = Math.max(0, Math.min(time - seconds / 2, LENGTH - seconds));
  const top = Math.max(0, Math.min(Math.ceil(row - rows / 2), ROWS - rows));
  zoom(from, from + seconds, top, top + rows);
}

function zoomTo(attempt) {
  const rows = nodesOf(attempt).map((node) => node.row).sort((a, b) => a - b);
  const margin = 2 * secondsOf(attempt);
  if (!held.gpus[attempt]) byId("rows").value = view.by = "cores";
  zoom(attempts.start[attempt] - margin, attempts.end[attempt] + margin, rows[0] - 2, rows.at(-1) + 3);
  byId("timeline").focus({ preventScroll: true });
  byId("charts").scrollIntoView();
}

function tellOf(attempt, left, top) {
  byId("tip").hidden = true;
  if (attempt < 0) return;
  const outcome = `${endingOf(attempt)}, ${duration(secondsOf(attempt))}; ${holdingOf(attempt)}`;
  showTip(byId("tip"), left, top, pathOf(attempts.task[attempt]), outcome, causes[attempts.cause[attempt]]);
}

function listenToTheMouse() {
  const canvas = byId("timeline");
  const box = byId("box");
  let anchor = null;
  let hasDragged = false;
  const point = (event) => {
    const { left, top, width, height } = canvas.getBoundingClientRect();
    const within = (value, least, most) => Math.min(most, Math.max(least, value));
    return [within(event.clientX - left, LEFT, width), within(event.clientY - top, 0, height)];
  };
  // A drag along one axis leaves the other as it is.
  const dragged = (event) => {
    const [x, y] = point(event);
    const [wide, tall] = [Math.abs(x - anchor[0]) > 6, Math.abs(y - anchor[1]) > 6];
    const xs = wide ? [Math.min(x, anchor[0]), Math.max(x, anchor[0])] : [LEFT, canvas.clientWidth];
    const ys = tall ? [Math.min(y, anchor[1]), Math.max(y, anchor[1])] : [0, canvas.clientHeight];
    return wide || tall ? [...xs, ...ys] : null;
  };
  const drop = () => {
    anchor = null;
    box.hidden = true;
  };
  const time = (x) => view.from + (x - LEFT) / geometry().perSecond;
  const row = (y) => view.top + y / geometry().rowHeight;
  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    anchor = point(event);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const area = anchor && dragged(event);
    box.hidden = !area;
    if (!area) return tellOf(attemptAt(event.offsetX, event.offsetY), event.offsetX, event.offsetY);
    const [left, right, top, bottom] = area;
    byId("tip").hidden = true;
    box.style.cssText = `left:${left}px;top:${top}px;width:${right - left}px;height:${bottom - top}px`;
  };
  canvas.onpointerup = (event) => {
    const area = anchor && dragged(event);
    drop();
    hasDragged = Boolean(area);
    if (area) zoom(time(area[0]), time(area[1]), row(area[2]), row(area[3]) - 1e-6);
  };
  canvas.onclick = (event) => {
    const attempt = hasDragged ? -1 : attemptAt(event.offsetX, event.offsetY);
    if (attempt >= 0) showTask(attempts.task[attempt], attempt, Math.floor(row(event.offsetY)));
  };
  canvas.onpointercancel = drop;
  canvas.onpointerleave = canvas.onblur = () => (byId("tip").hidden = true);
}

/** Where the attempt's first box begins among the rows; null if these rows do not show it. */
function topOf(attempt) {
  const [row, , pattern] = attempts.place[attempt];
  const top = patterns[pattern]?.[view.by === "cores" ? "coreBands" : "gpuBands"][0];
  return top === undefined ? null : row + top;
}

/** The nearest attempt in a direction: `across` in time, or `down` the rows. Without a chosen one, the first in view. */
function neighbourOf(chosen, across, down) {
  const top = chosen < 0 ? null : topOf(chosen);
  const { rowHeight, perSecond } = geometry();
  let [best, nearest] = [chosen, Infinity];
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const own = topOf(attempt);
    if (own === null || attempt === chosen) continue;
    if (top === null && isInView(attempt) && own >= view.top && own < view.bottom) return attempt;
    if (top === null) continue;
    const later = attempts.start[attempt] - attempts.start[chosen];
    if (across * later + down * (own - top) <= 0) continue;
    const apart = Math.max(0, attempts.start[attempt] - middleOf(chosen), middleOf(chosen) - attempts.end[attempt]);
    const [x, y] = [perSecond * (across ? Math.abs(later) : apart), rowHeight * Math.abs(own - top)];
    const distance = across ? x + 1000 * y : 1000 * x + y;
    if (distance < nearest) [best, nearest] = [attempt, distance];
  }
  return best;
}

function step(across, down) {
  const attempt = (view.selected = neighbourOf(view.selected, across, down));
  const top = attempt < 0 ? null : topOf(attempt);
  if (top === null) return;
  if (!isInView(attempt) || top < view.top || top >= view.bottom) zoomBy(1);
  drawOutline();
  tellOf(attempt, geometry().x(middleOf(attempt)), geometry().y(top));
}

function fillLegend() {
  const used = new Set(toneOf);
  const named = entries.filter((entry) => entry.colour < OTHER).map((entry) => [TONES[entry.colour], entry.name]);
  if (used.has(OTHER)) named.push([TONES[OTHER], "other entries"]);
  for (const tone of TONES.slice(OTHER + 1)) if (used.has(TONES.indexOf(tone))) named.push([tone, tone]);
  named.push(["start_up", "start-up"]);
  if (lanes.flat().some((bar) => bar.queued < bar.start)) named.push(["queue", "in the queue"]);
  byId("legend").append(...named.map(([tone, name]) => legendKey(`var(--${tone})`, name)));
}

/** GPUs, if they were the fuller of the two and the rows would not then hide much work that has none. */
function betterRows() {
  const seconds = (what, counts) =>
    held[what].reduce((sum, amount, attempt) => sum + (counts(attempt) ? amount * secondsOf(attempt) : 0), 0);
  const inAll = (what) => supply[what].reduce((sum, { from, to, amount }) => sum + amount * (to - from), 0) || 1;
  const cores = seconds("cores", () => true);
  const hidesLittle = seconds("cores", (attempt) => !held.gpus[attempt]) <= 0.05 * cores;
  return hidesLittle && seconds("gpus", () => true) / inAll("gpus") > (1.5 * cores) / inAll("cores") ? "gpus" : "cores";
}

function startTimeline() {
  const canvas = byId("timeline");
  byId("charts").hidden = false;
  canvas.style.height = `${Math.min(416, Math.max(120, 22 * mostOf("cores")))}px`;
  byId("lanes").style.height = `${lanes.length * laneHeight()}px`;
  byId("rows-choice").hidden = !mostOf("gpus");
  byId("rows").value = view.by = betterRows();
  byId("rows").onchange = () => {
    view.by = byId("rows").value;
    drawTimeline();
  };
  byId("zoom-in").onclick = () => zoomBy(0.5);
  byId("reset").onclick = () => zoom(0, LENGTH, 0, ROWS);
  fillLegend();
  listenToTheMouse();
  onKeys(canvas, {
    ArrowLeft: () => step(-1, 0),
    ArrowRight: () => step(1, 0),
    ArrowUp: () => step(0, -1),
    ArrowDown: () => step(0, 1),
    Enter: () => view.selected >= 0 && showTask(attempts.task[view.selected], view.selected),
    Escape: () => (byId("tip").hidden = true),
    "+": () => zoomBy(0.5),
    "=": () => zoomBy(0.5),
    "-": () => zoomBy(2),
  });
  drawWhenNeeded(canvas, drawCharts);
}

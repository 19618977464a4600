// Starts the page, and answers the mouse.

const TASKS_LISTED = 15;

function drawCharts() {
  drawTimeline();
  drawUsage("cores");
  drawUsage("gpus");
  drawAxis();
  byId("reset").disabled = view.from === 0 && view.to === LENGTH && view.top === 0 && view.bottom === ROWS;
}

function zoom(from, to, top, bottom) {
  view.from = Math.max(0, Math.min(from, LENGTH - 0.001));
  view.to = Math.min(LENGTH, Math.max(to, view.from + 0.005));
  view.top = Math.max(0, Math.min(Math.floor(top), ROWS - 1));
  view.bottom = Math.min(ROWS, Math.max(Math.ceil(bottom), view.top + 1));
  byId("tip").hidden = true;
  drawCharts();
}

function zoomTo(attempt) {
  const rows = nodesOf(attempt).map((node) => node.row).sort((a, b) => a - b);
  const margin = 2 * secondsOf(attempt);
  if (!held.gpus[attempt]) byId("rows").value = view.by = "cores";
  zoom(attempts.start[attempt] - margin, attempts.end[attempt] + margin, rows[0] - 2, rows.at(-1) + 3);
  byId("charts").scrollIntoView({ block: "nearest" });
}

function showTip(left, top) {
  const tip = byId("tip");
  const attempt = attemptAt(left, top);
  tip.hidden = attempt < 0;
  if (attempt < 0) return;
  const cause = causes[attempts.cause[attempt]];
  tip.replaceChildren(
    element("b", {}, pathOf(attempts.task[attempt])),
    element("div", {}, `${results[attempts.result[attempt]]}, ${duration(secondsOf(attempt))}; ${holdingOf(attempt)}`),
    element("div", { className: "note" }, cause.length > 160 ? `${cause.slice(0, 157)}...` : cause),
  );
  const fits = left + 14 + tip.offsetWidth < byId("timeline").clientWidth;
  tip.style.left = `${fits ? left + 14 : Math.max(0, left - 14 - tip.offsetWidth)}px`;
  tip.style.top = `${top + 14}px`;
}

function listenToTheMouse() {
  const canvas = byId("timeline");
  const box = byId("box");
  let anchor = null;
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
  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    anchor = point(event);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const area = anchor && dragged(event);
    box.hidden = !area;
    if (!area) return showTip(event.offsetX, event.offsetY);
    const [left, right, top, bottom] = area;
    byId("tip").hidden = true;
    box.style.cssText = `left:${left}px;top:${top}px;width:${right - left}px;height:${bottom - top}px`;
  };
  canvas.onpointerup = (event) => {
    if (!anchor) return;
    const area = dragged(event);
    const { rowHeight, perSecond } = geometry();
    const time = (x) => view.from + (x - LEFT) / perSecond;
    const row = (y) => view.top + y / rowHeight;
    drop();
    if (area) return zoom(time(area[0]), time(area[1]), row(area[2]), row(area[3]) - 1e-6);
    const attempt = attemptAt(event.offsetX, event.offsetY);
    // Scrolling to the task now would move the chart from under the second click of a double one.
    if (attempt >= 0) showTask(attempts.task[attempt], attempt, Math.floor(row(event.offsetY)), false);
  };
  canvas.onpointercancel = drop;
  canvas.onpointerleave = () => (byId("tip").hidden = true);
  canvas.ondblclick = byId("reset").onclick = () => zoom(0, LENGTH, 0, ROWS);
}

function fillLegend() {
  const used = new Set(toneOf);
  const entries = TONES.map((tone, position) => [tone, legend[position]]).slice(0, legend.length);
  if (used.has(OTHER)) entries.push(["stage6", "other stages"]);
  for (const tone of TONES.slice(OTHER + 1)) if (used.has(TONES.indexOf(tone))) entries.push([tone, tone]);
  for (const [tone, name] of [...entries, ["start_up", "start-up"]]) {
    const key = element("i", { className: "key", style: `background:var(--${tone})` });
    byId("legend").append(element("span", {}, key, name.length > 40 ? `${name.slice(0, 37)}...` : name));
  }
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

if (HAS_NODES) {
  byId("charts").hidden = false;
  byId("timeline").style.height = `${Math.min(416, Math.max(120, 22 * mostOf("cores")))}px`;
  byId("rows-choice").hidden = !mostOf("gpus");
  byId("rows").value = view.by = betterRows();
  byId("rows").onchange = () => {
    view.by = byId("rows").value;
    drawTimeline();
  };
  fillLegend();
  listenToTheMouse();
  new ResizeObserver(drawCharts).observe(byId("timeline")); // This draws them for the first time too.
  matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", drawCharts);
}
byId("tasks").hidden = false;
byId("state").append(...tasks.states.map((state) => element("option", {}, state)));
byId("search").oninput = byId("state").onchange = () => listTasks(TASKS_LISTED);
listTasks(TASKS_LISTED);
for (const button of document.querySelectorAll("[data-uid]")) {
  button.onclick = () => showTask(tasks.uid.indexOf(button.dataset.uid));
}

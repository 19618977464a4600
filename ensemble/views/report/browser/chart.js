// What the charts share: the part of the run that is in view, the time axis, and the charts of use under it.

const view = { from: 0, to: LENGTH, top: 0, bottom: ROWS, by: "cores", selected: -1 };
const longestName = jobs.reduce((most, job) => job.nodes.reduce((n, name) => Math.max(n, name.length), most), 0);
const LEFT = Math.min(150, Math.round(window.innerWidth / 5), Math.max(64, 14 + Math.ceil(6.6 * longestName)));

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** Clears the canvas and gives a pen that works in CSS pixels, however dense the screen. */
function prepare(canvas) {
  const ratio = window.devicePixelRatio || 1;
  const width = Math.max(canvas.clientWidth, LEFT + 10);
  const height = canvas.clientHeight;
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = `11px ${getComputedStyle(document.body).fontFamily}`;
  pen.textBaseline = "middle";
  const across = width - LEFT;
  const x = (time) => LEFT + Math.min(1, Math.max(0, (time - view.from) / (view.to - view.from))) * across;
  return { pen, width, height, across, x };
}

/** Draws once the canvas has its size, and again when that or the browser's colours change. */
function drawWhenNeeded(canvas, draw) {
  new ResizeObserver(draw).observe(canvas);
  matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", draw);
}

function label(pen, text, x, y, align) {
  pen.fillStyle = colour("soft");
  pen.textAlign = align;
  pen.fillText(text, x, y, align === "right" ? x : undefined);
}

function drawJobBorders({ pen, height, x }) {
  pen.fillStyle = colour("ink");
  for (const job of jobs.filter((each) => each.afterGap)) {
    if (view.from < job.start && job.start < view.to) pen.fillRect(Math.round(x(job.start)) - 1, 0, 1, height);
  }
}

const STEPS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30].concat(
  [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440, 2880, 10080].map((minutes) => 60 * minutes),
);

function tickText(time, step, last) {
  const two = (value) => String(Math.floor(value)).padStart(2, "0");
  const digits = Math.max(0, Math.ceil(-Math.log10(step) - 1e-9));
  if (last <= 120) return `${time.toFixed(digits)} s`;
  if (step >= 60 && last <= 7200) return `${Math.round(time / 60)} min`;
  if (step >= 3600) return `${Math.round(time / 3600)} h`;
  const exact = Number(time.toFixed(digits));
  const clock = `${Math.floor(exact / 3600)}:${two((exact / 60) % 60)}`;
  return step >= 60 ? `${clock} h` : `${clock}:${two(exact % 60)}${(exact % 1).toFixed(digits).slice(1)}`;
}

/** The ticks count the time in which a job ran, so they pass over the gaps in which jobs only waited. */
function drawAxis() {
  const { pen, width, across, x } = prepare(byId("axis"));
  const runTimeAt = (place) => queueGaps.reduce((time, [from, to]) => time - Math.max(0, Math.min(place, to) - from), place);
  const placeOf = (time) => queueGaps.reduce((place, [from, to]) => (place >= from ? place + to - from : place), time);
  const step = STEPS.find((each) => (each / (view.to - view.from)) * across >= 80) ?? STEPS.at(-1);
  for (let tick = Math.ceil(runTimeAt(view.from) / step); placeOf(tick * step) <= view.to; tick++) {
    const at = x(placeOf(tick * step));
    label(pen, tickText(tick * step, step, runTimeAt(view.to)), at, 15, at > width - 30 ? "right" : "center");
    pen.fillRect(Math.min(Math.round(at), width - 1), 0, 1, 5);
  }
}

/** Adds `weight` from `from` to `to`, in fractions of a pixel, to a row of differences that a running sum undoes. */
function addSpan(differences, offset, from, to, weight) {
  const first = Math.floor(from);
  const last = Math.floor(to);
  differences[offset + first] += weight * (1 - (from - first));
  differences[offset + first + 1] += weight * (from - first);
  differences[offset + last] -= weight * (1 - (to - last));
  differences[offset + last + 1] -= weight * (to - last);
}

/** `what` is "cores" or "gpus". Each column of pixels shows the mean over its time, so no short task is missed. */
function drawUsage(what) {
  const canvas = byId(what);
  const capacity = mostOf(what);
  canvas.hidden = !capacity;
  if (!capacity) return;
  const chart = prepare(canvas);
  const { pen, height, across, x } = chart;
  const stride = across + 2;
  const differences = new Float64Array(TONES.length * stride);
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const from = x(attempts.start[attempt]) - LEFT;
    const to = x(attempts.end[attempt]) - LEFT;
    if (to > from) addSpan(differences, toneOf[attempt] * stride, from, to, held[what][attempt]);
  }
  const scale = height / capacity;
  pen.fillStyle = colour("idle");
  for (const { from, to, amount } of supply[what]) {
    pen.fillRect(Math.round(x(from)), height - amount * scale, Math.round(x(to)) - Math.round(x(from)), amount * scale);
  }
  // Each tone is drawn from the floor to the top of its layer, the highest first, which leaves no seams.
  const tops = [];
  TONES.forEach((_, tone) => {
    const top = tone ? tops[tone - 1].slice() : new Float64Array(across);
    for (let column = 0, sum = 0; column < across; column++) {
      top[column] += sum += differences[tone * stride + column];
    }
    tops.push(top);
  });
  for (let tone = TONES.length - 1; tone >= 0; tone--) {
    pen.fillStyle = colour(TONES[tone]);
    for (let column = 0; column < across; column++) {
      const top = tops[tone][column];
      if (top - (tone ? tops[tone - 1][column] : 0) < 1e-6) continue;
      pen.fillRect(LEFT + column, height - top * scale, 1, top * scale);
    }
  }
  drawJobBorders(chart);
  label(pen, number(capacity), LEFT - 7, 6, "right");
  label(pen, "0", LEFT - 7, height - 5, "right");
  pen.fillStyle = colour("ink");
  pen.fillText(what === "gpus" ? "GPUs" : "Cores", LEFT - 7, height / 2);
}

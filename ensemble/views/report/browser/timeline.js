// Tasks over nodes and time. A node is a row, in which a task covers the cores, or the GPUs, that it holds.

const MOST_BOXES = 30000;
const MOST_FAILURES_ENLARGED = 3000;
const SHADE = 22;

/** Calls `visit(top, bottom, weight)`, in rows, for each part of the attempt that is in view. */
function eachBand(attempt, rowHeight, visit) {
  const place = attempts.place[attempt];
  for (let i = 0; i < place.length; i += 3) {
    const first = Math.max(place[i], view.top);
    const end = Math.min(place[i] + place[i + 1], view.bottom);
    if (first >= end) continue;
    const pattern = patterns[place[i + 2]];
    const share = pattern[view.by] / (kinds[pattern.kind][view.by] || 1);
    // Where a row is too thin to show which part of it is held, the shade says how much is.
    if (share > 0.9999 || (share && rowHeight < 3)) {
      visit(first, end, share);
      continue;
    }
    const bands = view.by === "cores" ? pattern.coreBands : pattern.gpuBands;
    for (let row = first; row < end; row++) {
      for (let j = 0; j < bands.length; j += 2) visit(row + bands[j], row + bands[j + 1], 1);
    }
  }
}

/** From -1 to 1, unrelated to its neighbours'. Tasks too small for a border are told apart by this alone. */
function shadeOf(attempt) {
  const mixed = Math.imul(attempt + 1, 0x9e3779b1);
  return Math.imul(mixed ^ (mixed >>> 15), 0x85ebca6b) / 2 ** 31;
}

function shaded(tone, shade) {
  return [1, 3, 5].map((at) => parseInt(tone.slice(at, at + 2), 16) + SHADE * shade);
}

function isInView(attempt) {
  return attempts.end[attempt] >= view.from && attempts.start[attempt] <= view.to;
}

function geometry() {
  const canvas = byId("timeline");
  const across = Math.max(canvas.clientWidth - LEFT, 10);
  const rowHeight = canvas.clientHeight / (view.bottom - view.top);
  return {
    rowHeight,
    perSecond: across / (view.to - view.from),
    x: (time) => LEFT + Math.min(1, Math.max(0, (time - view.from) / (view.to - view.from))) * across,
    y: (row) => (row - view.top) * rowHeight,
  };
}

/** As boxes, if there are few enough and most are large enough to be told apart; else null. */
function boxesInView({ rowHeight, x, y }) {
  const boxes = [];
  let area = 0;
  let areaOfSmall = 0;
  for (let attempt = 0; attempt < ATTEMPTS && rowHeight >= 3; attempt++) {
    if (!isInView(attempt)) continue;
    const left = x(attempts.start[attempt]);
    const width = x(attempts.end[attempt]) - left;
    eachBand(attempt, rowHeight, (top, bottom, weight) => {
      const height = y(bottom) - y(top);
      area += width * height;
      areaOfSmall += width < 2 || height < 1.5 ? width * height : 0;
      boxes.push([attempt, left, y(top), width, height, weight]);
    });
    if (boxes.length > MOST_BOXES) return null;
  }
  return rowHeight >= 3 && areaOfSmall <= area / 2 ? boxes : null;
}

function drawBoxes(pen, boxes) {
  const colours = TONES.map(colour);
  for (const [attempt, left, top, width, height, weight] of boxes) {
    pen.fillStyle = `rgb(${shaded(colours[toneOf[attempt]], height > 12 ? 0 : shadeOf(attempt))})`;
    pen.globalAlpha = 0.3 + 0.7 * weight;
    const gap = height > 12 ? 1 : height > 4 ? 0.4 : 0;
    // On whole pixels, boxes that touch leave no seam.
    const upper = height >= 2 ? Math.round(top) : top;
    const lower = height >= 2 ? Math.round(top + height) : top + height;
    pen.fillRect(left, upper, width > 3 ? width - 1 : Math.max(width, 0.5), lower - upper - gap);
  }
  pen.globalAlpha = 1;
  pen.fillStyle = colour("on-rank");
  pen.textAlign = "left";
  for (const [attempt, left, top, width, height] of boxes) {
    if (height < 15 || width < 40) continue;
    const task = attempts.task[attempt];
    const names = [pathOf(task), nameOf(task)];
    const name = names.find((each) => pen.measureText(each).width < width - 10);
    if (name) pen.fillText(name, left + 5, top + height / 2);
  }
}

/** Each pixel gets the mean colour of all that lies in it. Boxes drawn over one another would show only the last. */
function drawDensity({ pen, across, height }, { rowHeight, x, y }) {
  const stride = across + 2;
  const planes = TONES.map(() => null);
  const shades = new Float32Array(stride * height);
  let plane, from, to, shade;
  const add = (top, bottom, weight) => {
    const upper = y(top);
    const lower = Math.min(y(bottom), height);
    for (let line = Math.floor(upper); line < lower; line++) {
      const cover = weight * (Math.min(lower, line + 1) - Math.max(upper, line));
      addSpan(plane, line * stride, from, to, cover);
      addSpan(shades, line * stride, from, to, cover * shade);
    }
  };
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    from = x(attempts.start[attempt]) - LEFT;
    to = x(attempts.end[attempt]) - LEFT;
    if (to <= from) continue;
    plane = planes[toneOf[attempt]] ??= new Float32Array(stride * height);
    shade = SHADE * shadeOf(attempt);
    eachBand(attempt, rowHeight, add);
  }
  const mix = new Float32Array(4 * across * height);
  planes.forEach((differences, tone) => {
    if (!differences) return;
    const [red, green, blue] = shaded(colour(TONES[tone]), 0);
    for (let line = 0; line < height; line++) {
      for (let column = 0, cover = 0, at = 4 * line * across; column < across; column++, at += 4) {
        cover += differences[line * stride + column];
        if (cover < 1e-3) continue;
        mix[at] += cover * red;
        mix[at + 1] += cover * green;
        mix[at + 2] += cover * blue;
        mix[at + 3] += cover;
      }
    }
  });
  const image = new ImageData(across, height);
  const pixels = image.data;
  for (let line = 0; line < height; line++) {
    for (let column = 0, lighter = 0, at = 4 * line * across; column < across; column++, at += 4) {
      lighter += shades[line * stride + column];
      const cover = mix[at + 3];
      if (!cover) continue;
      for (let channel = at; channel < at + 3; channel++) pixels[channel] = (mix[channel] + lighter) / cover;
      pixels[at + 3] = 255 * cover ** 0.7; // So that one core of a large node can still be seen.
    }
  }
  const layer = element("canvas", { width: across, height });
  layer.getContext("2d").putImageData(image, 0, 0);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(layer, LEFT, 0);
}

/** One failure among 100,000 tasks would otherwise be a fraction of a pixel. */
function drawFailures(pen, { rowHeight, x, y }) {
  const marks = [];
  for (let attempt = 0; attempt < ATTEMPTS && marks.length <= MOST_FAILURES_ENLARGED; attempt++) {
    if (toneOf[attempt] !== FAILED || !isInView(attempt)) continue;
    const left = x(attempts.start[attempt]);
    const width = x(attempts.end[attempt]) - left;
    eachBand(attempt, rowHeight, (top, bottom) => {
      const height = y(bottom) - y(top);
      if (width < 2 || height < 2) marks.push([left, y(top), width, height]);
    });
  }
  pen.fillStyle = colour("failed");
  for (const [left, top, width, height] of marks.length <= MOST_FAILURES_ENLARGED ? marks : []) {
    const least = marks.length < 100 ? 2.5 : 1;
    pen.fillRect(left, top, Math.max(width, 2), Math.max(height, least));
  }
}

function drawRowNames({ pen, width, height }, { rowHeight, y }) {
  // Each job has its own nodes, so a row that has had several in view can only be counted.
  const shown = jobs.filter((job) => job.end > view.from && job.start < view.to && job.nodes.length);
  const every = Math.ceil((rowHeight >= 13 ? 13 : 30) / rowHeight);
  for (let row = view.top; row < view.bottom; row += every) {
    const names = [...new Set(shown.map((job) => nodeName(job, row)).filter(Boolean))];
    const name = names.length > 1 ? `node ${number(row + 1)}` : (names[0] ?? "");
    label(pen, name, LEFT - 7, Math.min(height - 6, Math.max(6, y(row + 0.5))), "right");
  }
  pen.fillStyle = colour("page");
  for (let row = view.top + 1; rowHeight >= 12 && row < view.bottom; row++) {
    pen.fillRect(LEFT, Math.round(y(row)) - 1, width, rowHeight >= 24 ? 2 : 1);
  }
}

function drawTimeline() {
  const chart = prepare(byId("timeline"));
  const { pen } = chart;
  const shape = geometry();
  const { x, y } = shape;
  for (const job of jobs) {
    pen.fillStyle = colour("idle");
    // Nodes that were given up together are one rectangle, which leaves no seams.
    for (let first = 0, next = 1; next <= job.nodes.length; next++) {
      if (job.nodeEnds[next] === job.nodeEnds[first]) continue;
      const top = y(job.row + first);
      pen.fillRect(x(job.start), top, x(job.nodeEnds[first]) - x(job.start), y(job.row + next) - top);
      first = next;
    }
    pen.fillStyle = colour("start_up");
    pen.fillRect(x(job.start), y(job.row), x(job.ready) - x(job.start), y(job.row + job.rows) - y(job.row));
  }
  const boxes = boxesInView(shape);
  if (boxes) drawBoxes(pen, boxes);
  else drawDensity(chart, shape);
  drawRowNames(chart, shape);
  drawFailures(pen, shape);
  drawJobBorders(chart);
  drawOutline();
}

function drawOutline() {
  const { rowHeight, x, y } = geometry();
  const marks = [];
  if (view.selected >= 0 && isInView(view.selected)) {
    const left = x(attempts.start[view.selected]);
    const width = Math.max(2, x(attempts.end[view.selected]) - left);
    eachBand(view.selected, rowHeight, (top, bottom) => {
      const height = Math.max(2, y(bottom) - y(top));
      const style = `left:${left}px;top:${y(top)}px;width:${width}px;height:${height}px`;
      marks.push({ style, className: height > 12 ? "tall" : "" });
    });
  }
  byId("outline").replaceChildren(...marks.slice(0, 500).map((mark) => element("i", mark)));
}

/** The attempt under this point of the canvas, or the nearest within two pixels; -1 if there is none. */
function attemptAt(left, top) {
  const { rowHeight, perSecond, x, y } = geometry();
  const time = view.from + (left - LEFT) / perSecond;
  const slack = 2 / perSecond;
  let best = -1;
  let nearest = 2;
  for (let attempt = 0; attempt < ATTEMPTS && left >= LEFT; attempt++) {
    if (attempts.end[attempt] < time - slack || attempts.start[attempt] > time + slack) continue;
    const aside = Math.max(0, x(attempts.start[attempt]) - left, left - x(attempts.end[attempt]));
    eachBand(attempt, rowHeight, (upper, lower) => {
      // Failures are drawn larger than life, so they are found that way too.
      const tiny = toneOf[attempt] === FAILED && y(lower) - y(upper) < 2;
      const distance = aside + Math.max(0, y(upper) - top, top - y(lower)) - (tiny ? 2.5 : 0);
      if (distance < nearest) [best, nearest] = [attempt, distance];
    });
  }
  return best;
}

// The jobs above the timeline, each with its wait in the queue before it.

function laneHeight() {
  return Math.max(2, Math.min(20, Math.floor(140 / lanes.length)));
}

/** Writes the first of these texts that fits between two places. */
function writeWithin(pen, texts, left, right, middle, ink) {
  const text = texts.find((each) => pen.measureText(each).width < right - left - 8);
  pen.fillStyle = colour(ink);
  pen.textAlign = "left";
  if (text) pen.fillText(text, left + 4, middle);
}

function drawLanes() {
  const { pen, height, x } = prepare(byId("lanes"));
  const size = laneHeight();
  label(pen, lanes.flat().length > 1 ? "Jobs" : "Job", LEFT - 7, height / 2, "right");
  lanes.forEach((bars, lane) => {
    const top = lane * size;
    for (const { name, queued, granted, start, end, waited } of bars) {
      pen.fillStyle = colour("queue");
      pen.fillRect(x(queued), top, x(granted) - x(queued), size - 1);
      pen.fillStyle = colour("start_up");
      pen.fillRect(x(granted), top, x(start) - x(granted), size - 1);
      pen.fillStyle = colour("soft");
      pen.fillRect(x(start), top, Math.max(0, x(end) - x(start) - 1), size - 1);
      if (size < 13) continue;
      const wait = waited === null ? null : duration(waited);
      const inQueue = wait ? [`${name}: queued ${wait}`, `queued ${wait}`, wait] : [];
      writeWithin(pen, inQueue, x(queued), x(start), top + size / 2, "ink");
      const names = [...(wait ? [`${name}, after ${wait} in the queue`] : []), name, name.replace(/^.*?job /, "")];
      writeWithin(pen, names, x(start), x(end), top + size / 2, "page");
    }
  });
}

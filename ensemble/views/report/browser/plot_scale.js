// The scale of one axis of the plot of results.

/** With no more digits than tell it from the next tick. */
function tickLabel(value, step) {
  if (Math.abs(value) < step / 2) return "0";
  const magnitude = (each) => Math.floor(Math.log10(Math.abs(each)) + 1e-9);
  if (Math.abs(value) >= 1e6 || Math.abs(value) < 1e-4) {
    return value.toExponential(Math.min(15, Math.max(0, magnitude(value) - magnitude(step)))).replace("e+", "e");
  }
  return value.toFixed(Math.min(20, Math.max(0, -magnitude(step))));
}

function evenTicks(low, high, most) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const step = power * ([1, 2, 5].find((factor) => (high - low) / (factor * power) <= most) ?? 10);
  const first = Math.ceil(low / step);
  const values = Array.from({ length: most + 1 }, (_, at) => (first + at) * step);
  return values.filter((value) => value <= high).map((value) => [value, tickLabel(value, step)]);
}

function logTicks(low, high, most) {
  if (high / low < 10) return evenTicks(low, high, most);
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const factors = 3 * (last - first) <= most + 3 ? [1, 2, 5] : [1];
  const ticks = [];
  for (let power = first; power <= last; power += Math.ceil((last - first) / (most + 1))) {
    for (const factor of factors) ticks.push([factor * 10 ** power, tickLabel(factor * 10 ** power, 10 ** power)]);
  }
  return ticks.filter(([value]) => low <= value && value <= high);
}

/** Returns the `ticks`, at most about `most`, and the `share` of the axis at which a value lies. */
function scaleOf(places, values, isLog, most) {
  if (places.names) {
    const every = Math.ceil(places.names.length / (2 * most));
    const ticks = places.names.map((name, at) => [at, name]).filter(([at]) => at % every === 0);
    return { ticks, share: (value) => (value + 0.5) / places.names.length };
  }
  const stretch = isLog ? Math.log10 : (value) => value;
  const least = stretch(values.reduce((a, b) => Math.min(a, b)));
  const greatest = stretch(values.reduce((a, b) => Math.max(a, b)));
  const margin = 0.06 * (greatest - least || Math.abs(least) || 1);
  const [low, high] = [least - margin, greatest + margin];
  const share = (value) => (stretch(value) - low) / (high - low);
  // A few values of a sweep are their own ticks, as they were written.
  const marks = places.marks.filter(([value]) => share(value) >= 0 && share(value) <= 1);
  const areApart = marks.every(([value], at) => !at || share(value) - share(marks[at - 1][0]) > 0.6 / most);
  if (marks.length && areApart) return { ticks: marks, share };
  return { ticks: isLog ? logTicks(10 ** low, 10 ** high, most) : evenTicks(low, high, most), share };
}

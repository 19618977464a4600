"use strict";
// The session, as drawing/data.py describes it, and the phrases for it.

const data = JSON.parse(document.getElementById("data").textContent);
const { jobs, lanes, queueGaps, kinds, patterns, entries, tasks, attempts, endings, causes } = data;
const { outputs, outputOf, results, selections, session, zone } = data;
const TASKS = tasks.uid.length;
const ATTEMPTS = attempts.task.length;
const LENGTH = Math.max(data.length, 0.001);
const ROWS = jobs.reduce((most, job) => Math.max(most, job.row + job.rows), 0);
const HAS_NODES = jobs.some((job) => job.nodes.length);

// A tone is a place in this list of the style sheet's colours.
const TONES = ["entry0", "entry1", "entry2", "entry3", "entry4", "entry5", "entry6", "preempted", "canceled", "failed"];
const OTHER = TONES.indexOf("entry6");
const FAILED = TONES.indexOf("failed");

const toneOf = new Uint8Array(ATTEMPTS);
const held = { cores: new Float64Array(ATTEMPTS), gpus: new Float64Array(ATTEMPTS) };
const lastAttempt = new Int32Array(TASKS).fill(-1);
const earlierAttempt = new Int32Array(ATTEMPTS);
for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
  const task = attempts.task[attempt];
  const result = endingOf(attempt);
  const place = attempts.place[attempt];
  toneOf[attempt] = TONES.includes(result) ? TONES.indexOf(result) : entries[tasks.entry[task]].colour;
  earlierAttempt[attempt] = lastAttempt[task];
  lastAttempt[task] = attempt;
  for (let i = 0; i < place.length; i += 3) {
    held.cores[attempt] += place[i + 1] * patterns[place[i + 2]].cores;
    held.gpus[attempt] += place[i + 1] * patterns[place[i + 2]].gpus;
  }
}

/** What the jobs have of "cores" or "gpus" over time, as steps of `from`, `to` and `amount`. */
function supplyOf(what) {
  const changes = new Map();
  const add = (time, amount) => changes.set(time, (changes.get(time) ?? 0) + amount);
  for (const job of jobs) {
    job.kinds.forEach((kind, node) => {
      add(job.start, kinds[kind][what]);
      add(job.nodeEnds[node], -kinds[kind][what]);
    });
  }
  const times = [...changes.keys()].sort((a, b) => a - b);
  let amount = 0;
  const steps = times.slice(1).map((to, i) => ({ from: times[i], to, amount: (amount += changes.get(times[i])) }));
  // One job's end and the next one's start can differ by a rounding error.
  return steps.filter((step) => step.to - step.from > 1e-5);
}

const supply = { cores: supplyOf("cores"), gpus: supplyOf("gpus") };

function mostOf(what) {
  return supply[what].reduce((most, step) => Math.max(most, step.amount), 0);
}

function nodeName(job, row) {
  return job.nodes[row - job.row];
}

function nameOf(task) {
  return tasks.name[task] || tasks.uid[task];
}

/** From its first part that has a name. */
function pathOf(task) {
  return tasks.shortStagePaths[tasks.stage[task]] + nameOf(task);
}

function fullPathOf(task) {
  return tasks.stagePaths[tasks.stage[task]] + nameOf(task);
}

function stateOf(task) {
  return tasks.replaced[task] ? "REPLACED" : tasks.states[tasks.state[task]];
}

function endingOf(attempt) {
  return endings[attempts.ending[attempt]];
}

function coresUsedBy(attempt) {
  return attempts.cpu[attempt] !== null && secondsOf(attempt) > 0 ? attempts.cpu[attempt] / secondsOf(attempt) : null;
}

function attemptsOf(task) {
  const found = [];
  for (let attempt = lastAttempt[task]; attempt >= 0; attempt = earlierAttempt[attempt]) found.push(attempt);
  return found.reverse();
}

function secondsOf(attempt) {
  return attempts.end[attempt] - attempts.start[attempt];
}

/** Its nodes in rank order, each with its row, its pattern and its first rank. */
function nodesOf(attempt) {
  const place = attempts.place[attempt];
  const found = [];
  for (let i = 0, rank = 0; i < place.length; i += 3) {
    const pattern = patterns[place[i + 2]];
    for (let row = place[i]; row < place[i] + place[i + 1]; row++, rank += pattern.ranks.length) {
      found.push({ row, pattern, rank, name: nodeName(jobs[attempts.job[attempt]], row) });
    }
  }
  return found;
}

/** What the attempt has of the node in this row, if anything. */
function patternOn(attempt, row) {
  const place = attempts.place[attempt];
  for (let i = 0; i < place.length; i += 3) {
    if (place[i] <= row && row < place[i] + place[i + 1]) return patterns[place[i + 2]];
  }
  return null;
}

function number(value) {
  return value.toLocaleString("en-US", { maximumFractionDigits: value >= 100 ? 0 : value >= 1 ? 1 : 2 });
}

function count(value, noun) {
  return `${number(value)} ${noun}${number(value) === "1" ? "" : "s"}`;
}

function duration(seconds) {
  if (seconds < 59.95) return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
  const whole = Math.round(seconds);
  const minutes = Math.floor(whole / 60);
  return minutes < 60 ? `${minutes} min ${whole % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** In the zone of the report, whichever the browser is in. */
function timeOfDay(unix) {
  return `${new Date(1000 * (unix + zone.offset)).toISOString().slice(0, 19).replace("T", " ")} ${zone.name}`;
}

function shorten(text, most) {
  return text.length > most ? `${text.slice(0, most - 1)}\u2026` : text;
}

function whereIs(attempt) {
  const nodes = nodesOf(attempt);
  return nodes.length === 1 ? nodes[0].name : count(nodes.length, "node");
}

function inJob(attempt) {
  return jobs.length > 1 ? `, in ${jobs[attempts.job[attempt]].name}` : "";
}

function holdingOf(attempt) {
  const gpus = held.gpus[attempt] ? ` and ${count(held.gpus[attempt], "GPU")}` : "";
  return `${count(held.cores[attempt], "core")}${gpus} on ${whereIs(attempt)}`;
}

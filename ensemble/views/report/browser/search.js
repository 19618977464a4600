// Finds tasks by path, pattern, uid or node, and by the text of their causes and their output.

let searchedPaths = null;

/** Returns a test of a path between slashes, for a pattern as `ensemble inspect` takes it; null for plain text. */
function patternTest(wanted) {
  if (!/[*?[]/.test(wanted)) return null;
  const source = `/${wanted.replace(/^\/+|\/+$/g, "")}/`.replace(/\*+|\[!?[^\]\\]+\]|[^\w/]/g, (sign) => {
    if (sign[0] === "*") return ".*";
    if (sign.length > 1) return sign.replace(/^\[!/, "[^");
    return sign === "?" ? "." : `\\${sign}`;
  });
  try {
    const pattern = new RegExp(source);
    return (path) => pattern.test(path);
  } catch {
    return null; // Such as a range that runs backwards.
  }
}

/** Returns a test of whether a task matches what has been typed. */
function searchFor(typed) {
  const wanted = typed.trim().toLowerCase();
  if (!wanted) return () => true;
  const has = (text) => text.toLowerCase().includes(wanted);
  searchedPaths ??= tasks.uid.map((_, task) => `/${fullPathOf(task)}/`.toLowerCase());
  const matches = patternTest(wanted);
  const inCause = causes.map(has);
  const inOutput = outputs.map((streams) => streams.some(([, text]) => has(text)));
  const rows = jobs.map((job) => {
    const position = job.nodes.findIndex((name) => name.toLowerCase() === wanted);
    return position < 0 ? -1 : job.row + position;
  });
  const inAttempt = (attempt) =>
    inCause[attempts.cause[attempt]] || inOutput[outputOf[attempt]] || patternOn(attempt, rows[attempts.job[attempt]]);
  // The uids of pipelines and stages are in the full path, but nobody searches for them by a digit.
  const inName = (task) => has(pathOf(task)) || (wanted.includes("/") && searchedPaths[task].includes(wanted));
  return (task) =>
    inName(task) ||
    tasks.uid[task].toLowerCase() === wanted ||
    matches?.(searchedPaths[task]) ||
    inCause[tasks.cause[task]] ||
    attemptsOf(task).some(inAttempt);
}

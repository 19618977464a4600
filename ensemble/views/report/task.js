// One task's facts, with its ranks on a drawing of the node; and the table in which tasks are found.

const MOST_ATTEMPTS_LISTED = 10;

function showTask(task, attempt = lastAttempt[task], row = -1, scroll = true) {
  const state = tasks.states[tasks.state[task]];
  const close = element("button", { onclick: closeTask }, "Close");
  const zoom = attempt < 0 ? null : element("button", { onclick: () => zoomTo(attempt) }, "Zoom to it");
  const title = element("h2", {}, `${pathOf(task)} `, element("span", { className: `tag ${state}` }, state));
  const panel = byId("task");
  panel.replaceChildren(
    element("div", { className: "heading" }, title, element("span", { className: "controls" }, zoom, close)),
    element("dl", {}, ...factsOf(task, attempt).flatMap(([name, value]) => [
      element("dt", {}, name),
      element("dd", {}, ...[value].flat()),
    ])),
  );
  if (attempt >= 0 && attempts.place[attempt].length) panel.append(placement(attempt, row));
  if (tasks.output[task]) {
    panel.append(element("p", { className: "note" }, "The end of its stderr:"), element("pre", {}, tasks.output[task]));
  }
  panel.hidden = false;
  view.selected = attempt;
  if (ROWS) drawOutline();
  if (scroll) panel.scrollIntoView({ block: "nearest" });
}

function closeTask() {
  byId("task").hidden = true;
  view.selected = -1;
  if (ROWS) drawOutline();
}

function factsOf(task, attempt) {
  const facts = [["Uid", tasks.uid[task]]];
  const all = attemptsOf(task);
  if (tasks.cause[task]) facts.push(["Cause", causes[tasks.cause[task]]]);
  all.forEach((each, position) => {
    if (all.length < 2 || (position < all.length - MOST_ATTEMPTS_LISTED && each !== attempt)) return;
    const outcome = `${results[attempts.result[each]]}, ${duration(secondsOf(each))} on ${whereIs(each)}${inJob(each)}`;
    const link = element("button", { className: "link", onclick: () => showTask(task, each) }, outcome);
    const head = each === attempt ? element("b", {}, outcome) : link;
    facts.push([`Attempt ${position + 1}`, [head, ` ${causes[attempts.cause[each]]}`]]);
  });
  if (attempt < 0) return [...facts, ["Started", "never"]];
  const job = jobs[attempts.job[attempt]];
  const started = new Date(1000 * (job.unix + attempts.start[attempt] - job.start));
  facts.push(["Started", `${started.toLocaleString("sv-SE")}, and ran for ${duration(secondsOf(attempt))}`]);
  if (jobs.length > 1) facts.push(["Job", job.name]);
  facts.push(["Held", holdingOf(attempt) + (tasks.pinned[task] ? "" : "; not pinned, so the drawing is only the plan")]);
  if (tasks.cpu[task] !== null && attempt === lastAttempt[task] && secondsOf(attempt) > 0) {
    const cores = count(tasks.cpu[task] / secondsOf(attempt), "core");
    facts.push(["Used", `${cores} on average; ${number(tasks.memory[task])} MB in its largest process`]);
  }
  return facts;
}

function placement(attempt, row) {
  const nodes = nodesOf(attempt);
  const ranks = ({ rank, pattern }) =>
    pattern.ranks.length > 1 ? `ranks ${rank}-${rank + pattern.ranks.length - 1}` : `rank ${rank}`;
  const drawing = element("div", { className: "node" });
  const draw = (node) => drawing.replaceChildren(...drawNode(attempt, node));
  const first = Math.max(0, nodes.findIndex((node) => node.row === row));
  let choice = element("b", {}, `${nodes[0].name}: ${ranks(nodes[0])}`);
  if (nodes.length > 1) {
    choice = element("select", { ariaLabel: "Node", onchange: () => draw(nodes[choice.selectedIndex]) });
    for (const node of nodes) choice.append(element("option", {}, `${node.name}: ${ranks(node)}`));
    choice.selectedIndex = first;
  }
  draw(nodes[first]);
  const key = "A square is a core, with the rank that had it. Grey is held by other tasks as this one ran; hatched is reserved.";
  return element("div", {}, choice, drawing, element("p", { className: "note" }, key));
}

/** Who else had the node's cores and GPUs, halfway through the attempt. */
function neighbours(attempt, row) {
  const time = (attempts.start[attempt] + attempts.end[attempt]) / 2;
  const found = [new Map(), new Map()];
  for (let other = 0; other < ATTEMPTS; other++) {
    if (other === attempt || attempts.start[other] > time || attempts.end[other] <= time) continue;
    for (const rank of patternOn(other, row)?.ranks ?? []) {
      found.forEach((holders, which) => rank[which].forEach((id) => holders.set(id, attempts.task[other])));
    }
  }
  return found;
}

function drawNode(attempt, { row, pattern, rank: firstRank }) {
  const kind = kinds[pattern.kind];
  const others = neighbours(attempt, row);
  const cell = (id, isGpu) => {
    const name = `${isGpu ? kind.gpuNoun : "core"} ${id}`;
    const made = element("span", { className: isGpu ? "cell gpu" : "cell", title: name }, isGpu ? name : "");
    const own = pattern.ranks.flatMap((rank, local) => (rank[+isGpu].includes(id) ? [local] : []));
    if (own.length) {
      made.classList.add("own", `rank${own[0] % 8}`);
      made.append(`${isGpu ? ": rank " : ""}${firstRank + own[0]}${own.length > 1 ? "+" : ""}`);
      made.title += own.map((local) => `\nrank ${firstRank + local}, on CPUs ${pattern.ranks[local][2]}`).join("");
    } else if (others[+isGpu].has(id)) {
      made.classList.add("other");
      made.title += `\n${pathOf(others[+isGpu].get(id))}`;
    } else if (!isGpu && kind.reserved.includes(id)) {
      made.classList.add("reserved");
    }
    return made;
  };
  const cells = (ids, isGpu) =>
    ids.length ? element("div", { className: "cells" }, ...ids.map((id) => cell(id, isGpu))) : null;
  return kind.domains.map(({ title, cores, gpus }) => {
    const range = cores.length > 1 ? `cores ${cores[0]}-${cores.at(-1)}` : `core ${cores[0]}`;
    const head = element("small", {}, `${title}, ${range}`);
    return element("div", { className: "domain" }, head, cells(cores, false), cells(gpus, true));
  });
}

let searchTexts = null;

function matchingTasks() {
  const wanted = byId("search").value.trim().toLowerCase();
  const state = tasks.states.indexOf(byId("state").value);
  const positions = jobs.map((job) => (wanted ? job.nodes.findIndex((name) => name.toLowerCase() === wanted) : -1));
  const rows = positions.map((position, job) => (position < 0 ? -1 : jobs[job].row + position));
  const isNode = rows.some((row) => row >= 0);
  if (wanted) searchTexts ??= tasks.uid.map((uid, task) => `${pathOf(task)}\n${uid}`.toLowerCase());
  const ranThere = (task) => attemptsOf(task).some((attempt) => patternOn(attempt, rows[attempts.job[attempt]]));
  const [failed, rest] = [[], []];
  for (let task = 0; task < TASKS; task++) {
    if (state >= 0 && tasks.state[task] !== state) continue;
    if (wanted && !searchTexts[task].includes(wanted) && !(isNode && ranThere(task))) continue;
    (tasks.states[tasks.state[task]] === "FAILED" ? failed : rest).push(task);
  }
  return failed.concat(rest);
}

function listTasks(most) {
  const found = matchingTasks();
  const figure = (tag, text) => element(tag, { className: "figure" }, text);
  const figures = ["Attempts", "Time", "Cores held", "Cores used", "GPUs", "Peak MB"].map((name) => figure("th", name));
  const head = element("tr", {}, ...["Task", "State", "Where"].map((name) => element("th", {}, name)), ...figures);
  const rows = found.slice(0, most).map((task) => {
    const attempt = lastAttempt[task];
    const state = tasks.states[tasks.state[task]];
    const seconds = attempt < 0 ? 0 : secondsOf(attempt);
    const measured = tasks.cpu[task] !== null && seconds > 0;
    const cells = [
      number(attemptsOf(task).length),
      attempt < 0 ? "" : duration(seconds),
      attempt < 0 ? "" : number(held.cores[attempt]),
      measured ? number(tasks.cpu[task] / seconds) : "",
      held.gpus[attempt] ? number(held.gpus[attempt]) : "",
      measured ? number(tasks.memory[task]) : "",
    ];
    return element(
      "tr",
      {},
      element("td", {}, element("button", { className: "link", onclick: () => showTask(task) }, pathOf(task))),
      element("td", { className: state }, state),
      element("td", {}, attempt < 0 ? "" : whereIs(attempt)),
      ...cells.map((text) => figure("td", text)),
    );
  });
  byId("list").replaceChildren(head, ...rows);
  byId("found").textContent = `${number(rows.length)} of ${count(found.length, "task")}.`;
  byId("more").hidden = rows.length === found.length;
  byId("more").onclick = () => listTasks(most + 200);
}

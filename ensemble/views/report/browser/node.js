// Where an attempt's ranks were: on a drawing of the node, and in a table.

const MOST_RANKS_UNFOLDED = 8;

/** Such as "0-3,8". */
function idList(ids) {
  const runs = [];
  for (const id of ids) {
    if (runs.at(-1)?.[1] === id - 1) runs.at(-1)[1] = id;
    else runs.push([id, id]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join(",");
}

/** Shows the node in this `row` first, if the attempt has it. */
function placement(attempt, row) {
  const nodes = nodesOf(attempt);
  const title = ({ name, rank, pattern }) =>
    `${name}: ${pattern.ranks.length > 1 ? `ranks ${rank}-${rank + pattern.ranks.length - 1}` : `rank ${rank}`}`;
  const shown = element("div");
  const key = "A square is a core. Those in colour are this task's, grey ones were held by others, and hatched ones are reserved.";
  const draw = (node) =>
    shown.replaceChildren(element("div", { className: "node" }, ...drawNode(attempt, node)), note(key), rankTable(node));
  const first = Math.max(0, nodes.findIndex((node) => node.row === row));
  let choice = title(nodes[0]);
  if (nodes.length > 1) {
    choice = element("select", { ariaLabel: "Node", onchange: () => draw(nodes[choice.selectedIndex]) });
    for (const node of nodes) choice.append(element("option", {}, title(node)));
    choice.selectedIndex = first;
  }
  draw(nodes[first]);
  return element("div", {}, element("h3", {}, choice), shown);
}

function rankTable({ pattern, rank: firstRank }) {
  const hasGpus = pattern.ranks.some(([, gpus]) => gpus.length);
  const row = (tag, ...cells) =>
    element("tr", {}, ...cells.slice(0, hasGpus ? 4 : 3).map((cell) => element(tag, {}, ...[cell].flat())));
  const rows = pattern.ranks.map(([cores, gpus, cpus], local) => {
    const key = element("i", { className: `key rank${local % 8}` });
    return row("td", [key, firstRank + local], idList(cores), cpus, idList(gpus));
  });
  const table = element("table", { id: "ranks" }, row("th", "Rank", "Cores", "CPU ids", "GPUs"), ...rows);
  if (rows.length <= MOST_RANKS_UNFOLDED) return table;
  return element("details", {}, element("summary", {}, `The cores of each of its ${rows.length} ranks here`), table);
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

function drawNode(attempt, { row, pattern }) {
  const kind = kinds[pattern.kind];
  const others = neighbours(attempt, row);
  const cell = (id, isGpu) => {
    const made = element("span", { className: isGpu ? "cell gpu" : "cell" }, isGpu ? `${kind.gpuNoun} ${id}` : id);
    const own = pattern.ranks.findIndex((rank) => rank[+isGpu].includes(id));
    if (own >= 0) {
      made.classList.add("own", `rank${own % 8}`);
    } else if (others[+isGpu].has(id)) {
      made.classList.add("other");
      made.title = pathOf(others[+isGpu].get(id));
    } else if (!isGpu && kind.reserved.includes(id)) {
      made.classList.add("reserved");
    }
    return made;
  };
  const cells = (ids, isGpu) =>
    ids.length ? element("div", { className: "cells" }, ...ids.map((id) => cell(id, isGpu))) : null;
  return kind.domains.map(({ title, cores, gpus }) =>
    element("div", { className: "domain" }, element("small", {}, title), cells(cores, false), cells(gpus, true)),
  );
}

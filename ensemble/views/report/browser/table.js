// A table that sorts by any column, and shows the first of any number of rows.

const FIRST_ROWS = window.innerWidth > 760 ? 15 : 6;
const FURTHER_ROWS = 200;
const inTextOrder = new Intl.Collator("en", { numeric: true }).compare;

/** Numbers come before text, and what is missing comes last in both directions. */
function sorted(rows, valueOf, isDescending) {
  const sign = isDescending ? -1 : 1;
  const [numbers, texts, missing] = [[], [], []];
  for (const row of rows) {
    const value = valueOf(row);
    (value === null ? missing : typeof value === "number" ? numbers : texts).push([value, row]);
  }
  numbers.sort((a, b) => sign * (a[0] - b[0]));
  texts.sort((a, b) => sign * inTextOrder(a[0], b[0]));
  return numbers.concat(texts, missing).map((each) => each[1]);
}

/**
 * Fills `holder`. A column has a `title` and a row's `value`, and may have its `cell` and `className`, and `isFigure`.
 * The order is kept in the address, under `orderName`.
 */
function showTable(holder, columns, rows, orderName) {
  const body = element("tbody");
  const found = element("span", { role: "status" });
  const more = element("button", { className: "link more" }, "Show more");
  let inOrder = rows;
  const cell = (column, row) => {
    const value = column.value(row);
    const className = column.className?.(row) ?? (column.isFigure ? "figure" : "");
    const made = element("td", { className }, value === null ? null : (column.cell?.(row, value) ?? String(value)));
    made.dataset.label = column.title;
    return made;
  };
  const add = (most) => {
    const further = inOrder.slice(body.rows.length, body.rows.length + most);
    body.append(...further.map((row) => element("tr", {}, ...columns.map((column) => cell(column, row)))));
    found.textContent = `${number(body.rows.length)} of ${count(rows.length, "task")}. `;
    more.hidden = body.rows.length === rows.length;
  };
  const sort = () => {
    const order = fromAddress(orderName) ?? "";
    const [direction, title] = [order.slice(0, order.indexOf(" ")), order.slice(order.indexOf(" ") + 1)];
    const at = columns.findIndex((column) => column.title === title);
    heads.forEach((head, position) => (head.ariaSort = position === at ? direction : null));
    inOrder = at < 0 ? rows : sorted(rows, columns[at].value, direction === "descending");
    body.replaceChildren();
    add(FIRST_ROWS);
  };
  const heads = columns.map(({ title, isFigure }, position) => {
    const onclick = () => {
      const now = heads[position].ariaSort;
      // The slowest and the largest are what people look for first.
      const isDescending = now ? now === "ascending" : isFigure;
      keepInAddress({ [orderName]: `${isDescending ? "descending" : "ascending"} ${title}` });
      sort();
    };
    return element("th", { scope: "col", className: isFigure ? "figure" : "" }, element("button", { onclick }, title));
  });
  more.onclick = () => {
    const first = body.rows.length;
    add(FURTHER_ROWS);
    body.rows[first].querySelector("button").focus();
  };
  const table = element("table", { className: "cards sortable" }, element("thead", {}, element("tr", {}, ...heads)), body);
  holder.replaceChildren(element("div", { className: "scroll" }, table), note(found, more));
  sort();
}

// Makes elements. Users' text only ever reaches the page as text nodes.

function byId(id) {
  return document.getElementById(id);
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== null));
  return made;
}

function note(...children) {
  return element("p", { className: "note" }, ...children);
}

function link(text, onclick) {
  return element("button", { className: "link", onclick }, text);
}

function legendKey(background, text) {
  return element("span", {}, element("i", { className: "key", style: `background:${background}` }), shorten(text, 48));
}

/** Gives a `select` these `[value, text]` options, and chooses `wanted` if it is one of them, or else `usual`. */
function offer(select, options, wanted, usual) {
  select.replaceChildren();
  for (const [value, text] of options) select.append(element("option", { value }, text));
  select.value = options.some(([value]) => value === wanted) ? wanted : usual;
}

/** Shows a tip beside a point of the chart that it belongs to. */
function showTip(tip, left, top, title, ...lines) {
  tip.replaceChildren(element("b", {}, title), ...lines.map((line) => element("div", {}, shorten(line, 160))));
  tip.hidden = false;
  tip.style.left = "0";
  const fits = left + 14 + tip.offsetWidth < tip.parentNode.clientWidth;
  tip.style.left = `${fits ? left + 14 : Math.max(0, left - 14 - tip.offsetWidth)}px`;
  tip.style.top = `${top + 14}px`;
}

/** Scrolls to a section, and takes the keyboard there. */
function goTo(section) {
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}

/** Has each of these keys call its function in place of the browser's own, unless a modifier is held. */
function onKeys(target, actions) {
  target.onkeydown = (event) => {
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  };
}

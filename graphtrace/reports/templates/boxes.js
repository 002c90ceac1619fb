const DEEPEST = 4;
const NARROWEST = 0.015; // of the width. Narrower boxes are in the table only.

function size(bytes) {
  const [scale, unit] = unitFor(bytes);
  return `${(bytes / scale).toFixed(scale > 1 && bytes < 99.95 * scale ? 1 : 0)} ${unit}`;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function nested(boxes) {
  const fresh = () => ({ children: new Map(), bytes: 0, own: 0 });
  const top = fresh();
  for (const box of boxes) {
    let node = top;
    top.bytes += box.bytes;
    for (const part of box.parts) {
      if (!node.children.has(part)) node.children.set(part, fresh());
      node = node.children.get(part);
      node.bytes += box.bytes;
    }
    node.own += box.bytes;
    node.note ||= box.note;
    node.leaks ||= box.leaks;
  }
  return top;
}

// One box for each part of a name, but one for a whole run of parts that never branches.
function branches(node, joiner, outer) {
  const found = [...node.children].map(([label, child]) => {
    while (child.children.size === 1 && !child.own) {
      const [[part, only]] = child.children;
      [label, child] = [label + joiner + part, only];
    }
    const path = outer ? outer + joiner + label : label;
    const note = child.note && child.note !== label ? `: ${child.note}` : "";
    const shown = /^\d+$/.test(label) && !note ? `layer ${label}` : label + note;
    return { ...child, label: shown, name: path + note, below: branches(child, joiner, path) };
  });
  if (found.length && node.own) found.push({ label: "(its own)", name: `${outer} (its own)`, bytes: node.own, below: [] });
  return found.sort((a, b) => b.bytes - a.bytes);
}

// `trail` is the boxes that have been zoomed into, starting with the whole.
function drawBoxes(trail, takesFocus) {
  const shown = trail.at(-1);
  const described = (node) => `${node.name}: ${size(node.bytes)}`;
  const level = (parent, above) => element("div", { className: "level" }, ...parent.below
    .filter((node) => node.bytes >= NARROWEST * shown.bytes)
    .map((node) => {
      const point = () => (byId("pointed").textContent = described(node));
      const box = element("button", {
        className: `box ${node.leaks ? "leaking" : ""}`,
        ariaLabel: described(node),
        onfocus: point,
        onmouseenter: point,
        onclick: () => node.below.length && drawBoxes([...above, node], true),
      }, element("span", {}, node.label), element("span", {}, size(node.bytes)));
      const inner = above.length - trail.length + 1 < DEEPEST ? [level(node, [...above, node])] : [];
      const branch = element("div", { className: "branch" }, box, ...inner);
      branch.style.width = `${(100 * node.bytes) / parent.bytes}%`;
      return branch;
    }));
  const rows = (parent, depth) => parent.below.flatMap((node) => {
    const name = element("td", {}, element("code", {}, node.name));
    name.style.paddingLeft = `${depth}em`;
    const share = element("td", { className: "faint" }, `${((100 * node.bytes) / trail[0].bytes).toFixed(0)}%`);
    return [element("tr", {}, element("th", { className: "size" }, size(node.bytes)), share, name), ...rows(node, depth + 1)];
  });
  byId("tree").replaceChildren(level(shown, trail));
  byId("boxes").replaceChildren(...rows(shown, 0));
  byId("pointed").textContent = shown.below.length ? "Choose a box to zoom in." : "No box matches the search.";
  byId("zoom").replaceChildren(...trail.map((node, at) =>
    element("button", { onclick: () => drawBoxes(trail.slice(0, at + 1), true) }, `${node.label} · ${size(node.bytes)}`)));
  if (takesFocus) byId("zoom").lastChild.focus();
}

function drawTree(tree, matches) {
  const top = nested(tree.boxes.filter((box) => matches(box.words)));
  drawBoxes([{ label: "All", bytes: top.bytes, below: branches(top, tree.joiner, "") }], false);
}

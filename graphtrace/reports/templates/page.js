const charts = JSON.parse(byId("charts").textContent);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
let shownTree = charts.trees[0];

// One rule for cards, rows and boxes: each word of the search is somewhere in their words.
function filter() {
  const wanted = (byId("search")?.value ?? "").trim();
  const terms = wanted.toLowerCase().split(/\s+/);
  const matches = (words) => terms.every((term) => words.toLowerCase().includes(term));
  const items = all("[data-words]");
  for (const item of items) item.hidden = !matches(item.dataset.words);
  for (const section of all("section")) {
    const own = all("[data-words]", section);
    section.hidden = own.length > 0 && own.every((item) => item.hidden);
  }
  const hasBoxes = charts.trees.some((tree) => tree.boxes.some((box) => matches(box.words)));
  if (shownTree) {
    byId("breakdown").hidden = !hasBoxes;
    drawTree(shownTree, matches);
    for (const button of all("[data-tree]")) button.ariaPressed = button.dataset.tree === shownTree.name;
  }
  byId("no-match").hidden = !wanted || hasBoxes || items.some((item) => !item.hidden);
  byId("no-match").textContent = `Nothing matches “${wanted}”.`;
}

async function start() {
  for (const button of all("[data-tree]")) {
    button.onclick = () => {
      shownTree = charts.trees.find((tree) => tree.name === button.dataset.tree);
      filter();
    };
  }
  byId("search")?.addEventListener("input", filter);
  // Back restores the search's text after this script has run, and sends no input event.
  addEventListener("pageshow", () => setTimeout(filter));
  filter();
  if (charts.plot) {
    await loadPlotly();
    await drawPlot(charts.plot);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawPlot(charts.plot));
  }
  document.body.dataset.ready = "true";
}

start();

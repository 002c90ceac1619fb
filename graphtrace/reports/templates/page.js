const byId = (id) => document.getElementById(id);
const charts = JSON.parse(byId("charts").textContent);
const palette = ["#4c78dd", "#e8883a", "#2fa47c", "#9a6bd6", "#d6609a", "#3aa6c4", "#a9a23a", "#7c8798"];
const config = { displayModeBar: false, responsive: true };
const layout = () => ({
  paper_bgcolor: "transparent",
  plot_bgcolor: "transparent",
  colorway: palette,
  font: { family: "system-ui, sans-serif", color: getComputedStyle(document.body).color },
});

// Plotly reads labels as markup.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function unitFor(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return [1024 ** power, ["B", "KiB", "MiB", "GiB", "TiB"][power]];
}

function size(bytes) {
  const [scale, unit] = unitFor(bytes);
  return `${(bytes / scale).toFixed(scale > 1 ? 1 : 0)} ${unit}`;
}

function drawTimeline() {
  const points = charts.curves.flatMap(([, curve]) => curve);
  if (points.length < 2) {
    byId("over-time").hidden = true;
    return;
  }
  const [scale, unit] = unitFor(Math.max(...points.map((point) => point[4])));
  const bySteps = points.some((point) => point[1] > 0);
  const start = Math.min(...points.map((point) => point[0]));
  const trace = (name, curve, column, extra) => {
    const shown = curve.filter((point) => !bySteps || point[1] > 0);
    const x = shown.map((point) => (bySteps ? point[1] : point[0] - start));
    return { name, x, y: shown.map((point) => point[column] / scale), mode: "lines", ...extra };
  };
  const [[, only]] = charts.curves;
  const traces =
    charts.curves.length > 1
      ? charts.curves.map(([name, curve]) => trace(name, curve, 2))
      : [trace("live", only, 2, { fill: "tozeroy" }), trace("peak", only, 4, { line: { dash: "dot" } })];
  const axis = { gridcolor: "#8883", zeroline: false, automargin: true };
  Plotly.newPlot("timeline", traces, {
    ...layout(),
    margin: { t: 0, r: 8, b: 0, l: 0 },
    hovermode: "x",
    legend: { orientation: "h", y: 1.12 },
    xaxis: { ...axis, title: { text: bySteps ? "step" : "seconds" } },
    yaxis: { ...axis, ticksuffix: ` ${unit}`, rangemode: "tozero", hoverformat: ".1f" },
  }, config);
}

let shownTree = charts.trees.holder.length ? "holder" : "line";

// One box for each part of a name, but one for a whole run of parts that never branches.
function boxes(rows, joiner) {
  const top = { children: new Map() };
  for (const [parts, bytes, leaks] of rows) {
    let node = top;
    for (const part of parts) {
      if (!node.children.has(part)) node.children.set(part, { children: new Map(), bytes: 0 });
      node = node.children.get(part);
      node.bytes += bytes;
    }
    node.isRow = true;
    node.leaks ||= leaks;
  }
  const found = [];
  const add = (children, parent) => {
    for (let [label, node] of children) {
      while (node.children.size === 1 && !node.isRow) {
        const [[part, only]] = node.children;
        [label, node] = [label + joiner + part, only];
      }
      const id = `${parent}\n${label}`;
      const colour = node.children.size ? "#8892a433" : node.leaks ? "#d6453d" : palette[0];
      found.push({ id, parent, label, bytes: node.bytes, colour });
      add(node.children, id);
    }
  };
  add(top.children, "");
  return found;
}

function drawTree() {
  const wanted = byId("search").value.toLowerCase();
  const joiner = { holder: "", module: ".", line: ":" }[shownTree];
  const rows = charts.trees[shownTree].filter(([parts]) => parts.join(joiner).toLowerCase().includes(wanted));
  const nodes = boxes(rows, joiner);
  const column = (read) => nodes.map(read);
  Plotly.react("tree", [{
    type: "treemap",
    branchvalues: "total",
    maxdepth: 4,
    ids: column((node) => node.id),
    parents: column((node) => node.parent),
    labels: column((node) => plain(node.label)),
    values: column((node) => node.bytes),
    text: column((node) => size(node.bytes)),
    hoverinfo: "label+text",
    marker: { cornerradius: 4, colors: column((node) => node.colour) },
    textfont: { color: column((node) => (node.colour.length > 7 ? layout().font.color : "#fff")) },
  }], { ...layout(), margin: { t: 22, r: 0, b: 0, l: 0 } }, config);
  for (const button of document.querySelectorAll("[data-tree]")) {
    button.setAttribute("aria-pressed", button.dataset.tree === shownTree);
  }
}

byId("search").addEventListener("input", ({ target }) => {
  for (const element of document.querySelectorAll(".searched")) {
    element.hidden = !element.textContent.toLowerCase().includes(target.value.toLowerCase());
  }
  if (window.Plotly) drawTree();
});

async function start() {
  const text = atob(byId("plotly").textContent);
  const packed = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) packed[at] = text.charCodeAt(at);
  const unpacked = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const script = document.createElement("script");
  script.textContent = await new Response(unpacked).text();
  document.head.append(script);
  drawTimeline();
  drawTree();
  for (const button of document.querySelectorAll("[data-tree]")) {
    button.addEventListener("click", () => {
      shownTree = button.dataset.tree;
      drawTree();
    });
  }
  document.body.dataset.ready = "true";
}

start();

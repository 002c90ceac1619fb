const byId = (id) => document.getElementById(id);

function unitFor(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return [1024 ** power, ["B", "KiB", "MiB", "GiB", "TiB"][power]];
}

// Plotly reads labels as markup.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

async function loadPlotly() {
  const packed = Uint8Array.from(atob(byId("plotly").textContent), (letter) => letter.charCodeAt(0));
  const unpacked = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const script = document.createElement("script");
  script.textContent = await new Response(unpacked).text();
  document.head.append(script);
}

function drawPlot(plot) {
  const color = getComputedStyle(document.body).color;
  const heights = (apart) => plot.curves.filter((curve) => curve.has_own_axis === apart).flatMap((curve) => curve.y);
  const [scale, unit] = unitFor(Math.max(...heights(false), ...plot.marks.map((mark) => mark.y ?? 0)));
  const [hostScale, hostUnit] = unitFor(Math.max(...heights(true)));
  const traces = plot.curves.map((curve) => ({
    name: plain(curve.name),
    x: curve.x,
    y: curve.y.map((bytes) => bytes / (curve.has_own_axis ? hostScale : scale)),
    yaxis: curve.has_own_axis ? "y2" : "y",
    mode: curve.has_markers ? "markers" : "lines",
    line: { color: curve.colour, dash: curve.dash },
    marker: { color: curve.colour, size: 9 },
  }));
  const rule = (across, at) => ({
    type: "line",
    line: { color, width: 1, dash: "dot" },
    ...(across ? { xref: "paper", x0: 0, x1: 1, y0: at, y1: at } : { yref: "paper", y0: 0, y1: 1, x0: at, x1: at }),
  });
  const rules = plot.marks.filter(({ x, y }) => x === null || y === null);
  const labels = plot.marks.map(({ label, x, y }) => ({
    text: label,
    ...(x === null ? { xref: "paper", x: 0.5, yanchor: "bottom" } : { x }),
    ...(y === null ? { yref: "paper", y: 0.5, xanchor: "left" } : { y: y / scale }),
    showarrow: x !== null && y !== null,
    arrowcolor: color,
    ax: -24,
    ay: -20,
  }));
  const axis = { gridcolor: "#8884", zeroline: false, automargin: true };
  return Plotly.react("timeline", traces, {
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", color },
    margin: { t: 0, r: 8, b: 0, l: 0 },
    hovermode: "x",
    hoverlabel: { namelength: -1 },
    showlegend: true,
    legend: { orientation: "h", y: 1.12 },
    shapes: rules.map(({ x, y }) => rule(x === null, x ?? y / scale)),
    annotations: labels,
    xaxis: { ...axis, title: { text: plot.x_title } },
    yaxis: { ...axis, ticksuffix: ` ${unit}`, rangemode: "tozero", hoverformat: ".1f" },
    yaxis2: {
      ...axis,
      title: { text: "host" },
      overlaying: "y",
      side: "right",
      showgrid: false,
      tickmode: "auto",
      ticksuffix: ` ${hostUnit}`,
      rangemode: "tozero",
      hoverformat: ".1f",
    },
  }, { displayModeBar: false, responsive: true });
}

"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const GRID = "#e2e6eb", RED = "#e0483e", BLUE = "#3f7fc4", GREEN = "#3aa38b", PURPLE = "#8b68b8", AMBER = "#eaa23c";

// Plotly reads tags in labels, and a model's names must stay text.
const plain = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const unitOf = (value, units) => units.find(([, scale]) => value >= scale) ?? units.at(-1);
const TIMES = [["s", 1], ["ms", 1e-3], ["us", 1e-6]];
const SIZES = [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]];

function seconds(value) {
  const [name, scale] = unitOf(value, TIMES);
  return `${Number((value / scale).toPrecision(3))} ${name}`;
}

function draw(target, traces, layout) {
  const common = {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1d2733" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    margin: { l: 110, r: 10, t: 30, b: 28 },
    hovermode: "closest",
  };
  const buttons = [["zoomIn2d", "zoomOut2d", "pan2d", "zoom2d", "autoScale2d"]];
  const config = { responsive: true, displaylogo: false, doubleClick: "autosize", modeBarButtons: buttons };
  return Plotly.react(target, traces, { ...common, ...layout }, config);
}

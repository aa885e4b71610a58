const fitting = data.filter((size) => size.fits), devices = data.map((size) => size.devices);

function line(name, color, value, dash) {
  const x = fitting.map((size) => size.devices);
  return { type: "scatter", mode: dash ? "lines" : "lines+markers", name, x, y: fitting.map(value), line: { color, dash } };
}

function drawLines(target, traces, yaxis) {
  const [first, last] = [devices[0], devices.at(-1)].map(Math.log10);
  const smallest = fitting[0].devices;
  return draw(target, traces, {
    height: 340, margin: { l: 60, r: 10, t: 30, b: 44 }, yaxis: { gridcolor: GRID, ...yaxis },
    xaxis: { type: "log", tickvals: devices, range: [first - 0.1, last + 0.1], title: { text: "devices" }, gridcolor: GRID },
    shapes: [{ type: "line", x0: smallest, x1: smallest, yref: "paper", y0: 0, y1: 1, line: { color: GREEN, width: 1 } }],
    annotations: [{ x: Math.log10(smallest), yref: "paper", y: 0.5, xanchor: "right", textangle: -90, text: "the smallest that fits", showarrow: false, font: { color: GREEN } }],
  });
}

function drawSizes() {
  const [unit, scale] = unitOf(fitting[0].step_time, TIMES);
  const time = (size) => size.step_time / scale;
  return [
    drawLines("time", [line("predicted", BLUE, time), line("with perfect scaling", "#8794a5", (size) => time(size) * size.efficiency, "dash")],
      { rangemode: "tozero", ticksuffix: ` ${unit}` }),
    drawLines("efficiency", [line("against the smallest", BLUE, (size) => size.efficiency), line("utilisation", AMBER, (size) => size.utilisation)],
      { rangemode: "tozero", tickformat: ".0%" }),
  ];
}

Promise.all(fitting.length ? drawSizes() : []).then(() => { document.body.dataset.state = "drawn"; });

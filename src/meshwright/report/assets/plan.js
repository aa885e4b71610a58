const COLOURS = {
  forward: BLUE, backward: GREEN, "input gradients": GREEN, "weight gradients": "#9ad0a5", optimizer: PURPLE,
  "waits for the host": "#8794a5", "exposed communication": RED, collective: AMBER, bubble: "#e9e2d0",
};
const NAMES = { host: "waits for the host", exposed: "exposed communication" };
const MEMORY_COLOURS = [BLUE, GREEN, PURPLE, AMBER, "#93bde6", "#8794a5"];
const [TIME_UNIT, TIME_SCALE] = unitOf(data.stepTime, TIMES);
const WHOLE_STEP = [0, data.stepTime / TIME_SCALE];
const MOST_BARS = 5000;

const timeAxis = (range) => ({ range: [...range], ticksuffix: ` ${TIME_UNIT}`, gridcolor: GRID, zeroline: false });

// A few machines are rows, with each device's index written in. Many are columns.
function drawAxis(axis, position) {
  const isFew = data.machines.length <= 8, isSmall = data.machines.length <= 16 && axis.grid.length <= 16;
  const [across, down] = isFew ? ["device", "machine"] : ["machine", "device"];
  const trace = {
    type: "heatmap", z: axis.grid, transpose: isFew, showscale: !isSmall, hoverongaps: false,
    [isFew ? "y" : "x"]: data.machines, [isFew ? "x" : "y"]: axis.grid.map((_, seat) => seat),
    colorscale: [[0, "#e3edf8"], [1, "#1f5796"]], colorbar: { thickness: 8, outlinewidth: 0 },
    zmin: 0, zmax: Math.max(axis.size - 1, 1), xgap: isSmall ? 2 : 0, ygap: isSmall ? 2 : 0,
    texttemplate: isSmall ? "%{z}" : "", textfont: { size: 11 },
    hovertemplate: `${across} %{x}, ${down} %{y}: index %{z}<extra></extra>`,
  };
  const scale = (text) => ({ showgrid: false, zeroline: false, type: isSmall ? "category" : "linear", title: { text, standoff: 4 } });
  return draw(`axis-${position}`, [trace], {
    height: isFew ? 62 + 22 * data.machines.length : 190, margin: { l: 44, r: 0, t: 22, b: 38 },
    xaxis: scale(across), yaxis: { ...scale(down), autorange: "reversed" },
  });
}

// A track lists each turn's task, its microbatch and the wait before it, which is a bubble.
function turnsOf(track, lane) {
  let clock = 0;
  return track.turns.flatMap(([number, microbatch, wait]) => {
    const task = data.tasks[number];
    const bubble = { lane, kind: "bubble", start: clock, end: (clock += wait * data.tick), label: "waits for another stage" };
    const place = (task.stage === null ? "" : `, stage ${task.stage}`) + (microbatch === null ? "" : `, microbatch ${microbatch}`);
    const turn = { lane, task, kind: task.kind, start: clock, end: (clock += task.ticks * data.tick), label: task.phase + place, text: microbatch };
    return wait > 1 ? [bubble, turn] : [turn];
  });
}

// A task's spans in full, and in brief: all those of one kind and stream as one.
for (const task of data.tasks) {
  task.bars = task.spans.map(([caption, start, ticks]) => {
    const [activity, label, axes] = data.captions[caption];
    const lane = activity === "collective" ? `over ${axes}` : "compute";
    return { lane, kind: NAMES[activity] ?? activity, start: start * data.tick, end: (start + ticks) * data.tick, label };
  });
  task.brief = packed(task.bars, 0);
  const longest = task.brief.filter((bar) => bar.lane === "compute").sort((a, b) => b.end - b.start - (a.end - a.start))[0];
  task.kind = task.phase in COLOURS ? task.phase : longest?.kind;
}

function packed(bars, start) {
  const lanes = new Map();
  for (const { lane, kind, start, end } of bars) {
    const kinds = lanes.get(lane) ?? lanes.set(lane, new Map()).get(lane);
    kinds.set(kind, (kinds.get(kind) ?? 0) + end - start);
  }
  return [...lanes].flatMap(([lane, kinds]) => {
    let clock = start;
    return [...kinds].map(([kind, length]) => ({ lane, kind, start: clock, end: (clock += length), label: "several: zoom in" }));
  });
}

const overlaps = (range) => (bar) => bar.end > range[0] * TIME_SCALE && bar.start < range[1] * TIME_SCALE;

function spansOf(turns, range) {
  const seen = turns.filter(overlaps(range));
  const detail = seen.reduce((sum, turn) => sum + (turn.task?.bars.length ?? 0), 0) > 20 * MOST_BARS ? "brief" : "bars";
  return seen.flatMap((turn) => turn.task?.[detail].map((bar) => ({ ...bar, start: turn.start + bar.start, end: turn.start + bar.end }))
    ?? [{ ...turn, lane: "compute" }]);
}

// The bars in view. Where they are too many, the narrow ones in each cell of time are packed by kind.
function inView(bars, range, lanes) {
  const seen = bars.filter(overlaps(range));
  if (seen.length <= MOST_BARS) return seen;
  const width = (range[1] - range[0]) * TIME_SCALE * 3 * lanes.length / MOST_BARS, cells = new Map(), wide = [];
  for (const bar of seen) {
    const key = `${Math.floor(bar.start / width)} ${bar.lane}`;
    (bar.end - bar.start >= width ? wide : cells.get(key) ?? cells.set(key, []).get(key)).push(bar);
  }
  return wide.concat([...cells.values()].flatMap((cell) => packed(cell, cell[0].start)));
}

function drawBars(target, bars, lanes, range, hasBorders) {
  const seen = inView(bars, range, lanes);
  const pixels = target.clientWidth / ((range[1] - range[0]) * TIME_SCALE);
  const traces = Object.entries(COLOURS).map(([kind, color]) => {
    const own = seen.filter((bar) => bar.kind === kind), widths = own.map((bar) => (bar.end - bar.start) * pixels);
    return {
      type: "bar", orientation: "h", name: kind, width: 0.8, hoverinfo: "text",
      // Plotly widens an opaque bar to a whole pixel, which would overstate short waits.
      marker: { color: `${color}fc`, line: { color: "#fff", width: widths.map((width) => (hasBorders && width > 4 ? 0.7 : 0)) } },
      y: own.map((bar) => lanes.indexOf(bar.lane)),
      base: own.map((bar) => bar.start / TIME_SCALE),
      x: own.map((bar) => (bar.end - bar.start) / TIME_SCALE),
      text: own.map((bar, i) => (widths[i] > 14 ? String(bar.text ?? "") : "")),
      textposition: "inside", insidetextanchor: "middle", textangle: 0, textfont: { color: "#fff", size: 10 },
      hovertext: own.map((bar) => `${plain(bar.label)}<br>${kind}, ${seconds(bar.end - bar.start)}`),
    };
  });
  return draw(target, traces.filter((trace) => trace.x.length), {
    barmode: "overlay", showlegend: true, height: 60 + lanes.length * (lanes.length > 8 ? 17 : 28), xaxis: timeAxis(range),
    yaxis: {
      tickvals: lanes.map((_, i) => i), ticktext: lanes.map((lane) => `${plain(lane)} `), range: [lanes.length - 0.5, -0.5],
      fixedrange: true, showgrid: false, zeroline: false,
    },
  });
}

const peakOf = (track) => Math.max(...track.memory.map(([, ...held]) => held.reduce((a, b) => a + b)));

function drawMemory(target, track, range) {
  const peak = peakOf(track);
  // A limit far above the peak would flatten the curve, so it is then only named.
  const isNear = track.limit < 5 * peak, top = 1.12 * (isNear ? Math.max(peak, track.limit) : peak);
  const [unit, scale] = unitOf(top, SIZES), [limitUnit, limitScale] = unitOf(track.limit, SIZES);
  const traces = data.kinds.map((name, i) => ({
    type: "scatter", mode: "lines", stackgroup: "held", name, fillcolor: MEMORY_COLOURS[i],
    line: { width: 0, color: MEMORY_COLOURS[i] }, hovertemplate: `%{y:.3r} ${unit}`,
    x: track.memory.map(([time], n) => time / TIME_SCALE + n * 1e-9), // Stacking merges points of one time.
    y: track.memory.map((row) => row[i + 1] / scale),
  }));
  const y = (isNear ? track.limit : top / 1.12) / scale;
  const text = `limit ${Number((track.limit / limitScale).toPrecision(4))} ${limitUnit}${isNear ? "" : ", far above"}`;
  return draw(target, traces, {
    height: 230, hovermode: "x unified", xaxis: { ...timeAxis(range), hoverformat: ".4r" },
    yaxis: { range: [0, top / scale], ticksuffix: ` ${unit} `, gridcolor: GRID, fixedrange: true },
    shapes: isNear ? [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: RED, dash: "dash", width: 1.5 } }] : [],
    annotations: [{ xref: "paper", x: 1, y, text, yanchor: "bottom", showarrow: false, font: { color: RED } }],
  });
}

// The three charts share their range of time, and two of them the rank that is chosen.
async function drawTimeline() {
  const [schedule, streams, memory, choice] = ["schedule", "streams", "memory", "rank"].map((id) => document.getElementById(id));
  const turns = data.tracks.map((track, home) => turnsOf(track, `pp=${home}`));
  const ranks = turns.map((_, home) => `pp=${home}`);
  const lanes = [...new Set(["compute", ...data.tasks.flatMap((task) => task.brief.map((bar) => bar.lane))])];
  const excess = data.tracks.map((track) => peakOf(track) - track.limit);
  let range = WHOLE_STEP, home = excess.indexOf(Math.max(...excess));
  const redraw = () => Promise.all([
    schedule && drawBars(schedule, turns.flat(), ranks, range, true),
    drawBars(streams, spansOf(turns[home], range), lanes, range, false),
    drawMemory(memory, data.tracks[home], range),
  ]);
  await redraw();
  if (choice) {
    choice.value = home;
    choice.onchange = () => { home = Number(choice.value); redraw(); };
  }
  for (const chart of [schedule, streams, memory].filter(Boolean)) {
    chart.on("plotly_relayout", (change) => {
      if (!Object.keys(change).some((key) => key.startsWith("xaxis"))) return;
      range = "xaxis.range[0]" in change ? [...chart.layout.xaxis.range] : WHOLE_STEP;
      redraw();
    });
  }
}

Promise.all([...data.axes.map(drawAxis), data.tracks.length && drawTimeline()])
  .then(() => { document.body.dataset.state = "drawn"; });

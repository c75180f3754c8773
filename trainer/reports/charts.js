// Overlaid curves in SVG. Users' text reaches the page only through textContent.

const MARGIN = { left: 58, right: 18, top: 14, bottom: 38 };
const REACH_PX = 16;

function addShape(svg, tag, attributes, text = "") {
  const shape = document.createElementNS(svg.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return svg.appendChild(shape);
}

function numberText(value) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(7));
  return size && (size < 1e-4 || size >= 1e7) ? rounded.toExponential() : String(rounded);
}

function roundTicks(low, high, leastGap = 0) {
  const rough = Math.max((high - low) / 7, leastGap);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function logTicks(low, high) {
  if (high - low < 1) return roundTicks(10 ** low, 10 ** high);
  const powers = roundTicks(Math.floor(low), high, 1);
  return powers
    .flatMap((power) => (high - low < 3 ? [1, 2, 5] : [1]).map((factor) => factor * 10 ** power))
    .filter((tick) => tick >= 10 ** low && tick <= 10 ** high);
}

// Maps values to the pixels between `from` and `to`. A single value gets a range around it.
function makeAxis(values, from, to, { log = false, leastGap = 0, padding = 0 }) {
  const warp = log ? Math.log10 : (value) => value;
  let low = warp(values.reduce((a, b) => Math.min(a, b)));
  let high = warp(values.reduce((a, b) => Math.max(a, b)));
  const room = high > low ? (high - low) * padding : Math.max(Math.abs(low) / 10, leastGap) || 1;
  low -= room;
  high += room;
  return {
    at: (value) => from + ((warp(value) - low) / (high - low)) * (to - from),
    ticks: log ? logTicks(low, high) : roundTicks(low, high, leastGap),
  };
}

// How far a point is from a segment, and how far along it (0 to 1) the nearest place lies.
function project([x, y], [x0, y0], [x1, y1]) {
  const [dx, dy] = [x1 - x0, y1 - y0];
  const share = ((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1);
  const along = Math.max(0, Math.min(1, share));
  return { distance: Math.hypot(x0 + along * dx - x, y0 + along * dy - y), along };
}

class Chart {
  constructor(figure, data) {
    this.data = data;
    this.svg = figure.querySelector("svg");
    this.metric = figure.querySelector("select");
    this.log = figure.querySelector("input");
    this.tip = figure.querySelector(".tip");
    this.lines = [];
  }

  draw() {
    const { svg } = this;
    const metric = this.metric.value;
    const log = this.log.checked;
    svg.replaceChildren();
    svg.setAttribute("aria-label", `${metric} against step`);
    this.lines = this.data.runs
      .filter((run) => Object.hasOwn(run.curves, metric))
      .map((run) => ({ run, points: run.curves[metric].filter(([, value]) => !log || value > 0) }))
      .filter(({ points }) => points.length)
      .sort((a, b) => b.run.group - a.run.group); // The best group is drawn last, on top.
    if (!this.lines.length) {
      addShape(svg, "text", { x: MARGIN.left, y: 60 }, "A log scale needs positive values.");
      return;
    }

    // Hundreds of dimmed lines would add up, and bury the highlighted ones.
    svg.style.setProperty("--dimmed", Math.min(0.12, 10 / this.lines.length));
    const all = this.lines.flatMap(({ points }) => points);
    const right = svg.clientWidth - MARGIN.right;
    const bottom = svg.clientHeight - MARGIN.bottom;
    const x = makeAxis([0, ...all.map(([step]) => step)], MARGIN.left, right, { leastGap: 1 });
    const y = makeAxis(all.map(([, value]) => value), bottom, MARGIN.top, { log, padding: 0.04 });
    this.drawGrid(x, y, right, bottom);
    for (const line of this.lines) {
      line.pixels = line.points.map(([step, value]) => [x.at(step), y.at(value)]);
      let d = `M${line.pixels.map((pixel) => pixel.map((p) => p.toFixed(1))).join("L")}`;
      // A single point makes no line, so it gets a ring.
      if (line.pixels.length === 1) d += "m-3,0a3,3 0 1 0 6,0a3,3 0 1 0 -6,0";
      addShape(svg, "path", {
        d,
        class: line.run.status === "finished" ? "curve" : "curve unfinished",
        stroke: this.data.groups[line.run.group].colour,
        "data-group": line.run.group,
      });
      if (line.run.fork) this.drawFork(line, x.at(line.run.fork.step));
    }
  }

  // A dot on the line, at the step where the run left its parent.
  drawFork({ run, pixels }, cx) {
    const after = pixels.findIndex(([x]) => x >= cx);
    if (after < 0 || pixels[0][0] > cx) return;
    const [[x0, y0], [x1, y1]] = [pixels[Math.max(after - 1, 0)], pixels[after]];
    const cy = y0 + ((y1 - y0) * (cx - x0)) / (x1 - x0 || 1);
    const fill = this.data.groups[run.group].colour;
    addShape(this.svg, "circle", { cx, cy, r: 4.5, fill, class: "fork", "data-group": run.group });
  }

  drawGrid(x, y, right, bottom) {
    const label = (x, y, anchor, text) =>
      addShape(this.svg, "text", { x, y, "text-anchor": anchor }, text);
    for (const tick of y.ticks) {
      addShape(this.svg, "line", { x1: MARGIN.left, x2: right, y1: y.at(tick), y2: y.at(tick) });
      label(MARGIN.left - 8, y.at(tick) + 4, "end", numberText(tick));
    }
    for (const tick of x.ticks) {
      addShape(this.svg, "line", { x1: x.at(tick), x2: x.at(tick), y1: MARGIN.top, y2: bottom });
      label(x.at(tick), bottom + 17, "middle", numberText(tick));
    }
    label((MARGIN.left + right) / 2, bottom + 34, "middle", "step");
  }

  // Describes the line nearest the pointer. Returns its group, or null if none is near.
  point(event) {
    const box = this.svg.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    let nearest = null;
    let least = REACH_PX;
    for (const line of this.lines) {
      line.pixels.forEach((pixel, index) => {
        const next = Math.min(index + 1, line.pixels.length - 1);
        const { distance, along } = project([x, y], pixel, line.pixels[next]);
        if (distance > least) return;
        least = distance;
        nearest = [line.run, line.points[along < 0.5 ? index : next]];
      });
    }
    this.tip.hidden = !nearest;
    if (!nearest) return null;
    const [run, [step, value]] = nearest;
    this.tip.textContent = [
      this.data.groups[run.group].label,
      [`seed ${run.seed}`, ...run.fold, run.status].join(", "),
      ...(run.fork ? [`forked from ${run.fork.parent} at step ${run.fork.step}`] : []),
      `${numberText(value)} at step ${step}`,
    ].join("\n").trim();
    const onLeft = x < box.width / 2;
    this.tip.style.left = onLeft ? `${x + 14}px` : "";
    this.tip.style.right = onLeft ? "" : `${box.width - x + 14}px`;
    this.tip.style.top = `${y + 44}px`;
    return run.group;
  }
}

// Sorting the tables, and highlighting a group in tables and charts alike. Follows charts.js.

const data = JSON.parse(document.getElementById("data").textContent);
const boxes = [...document.querySelectorAll("#groups input")]; // By group, however rows are sorted.
const collator = new Intl.Collator(undefined, { numeric: true });
let pointedAt = null;

// A number, a text, or null for a cell that has no value.
function sortKey(cell) {
  if (cell.dataset.value) return Number(cell.dataset.value);
  const text = cell.textContent.trim();
  if (!text || text === "–" || cell.classList.contains("score")) return null;
  return Number.isFinite(Number(text)) ? Number(text) : text;
}

function compareKeys(a, b) {
  if (typeof a !== typeof b) return typeof a === "number" ? -1 : 1;
  return typeof a === "number" ? a - b : collator.compare(a, b);
}

function sortBy(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0];
  const keyed = [...body.rows].map((row) => [sortKey(row.cells[heading.cellIndex]), row]);
  // Rows without a value go last in either direction.
  keyed.sort(([a], [b]) =>
    a === null || b === null ? (a === null) - (b === null) : sign * compareKeys(a, b));
  for (const [, row] of keyed) body.append(row);
}

function highlight() {
  const lit = boxes.map((box, group) => box.checked || group === pointedAt);
  document.body.classList.toggle("focused", lit.includes(true));
  for (const element of document.querySelectorAll("[data-group]")) {
    element.classList.toggle("lit", lit[element.dataset.group]);
  }
}

function pointAt(group) {
  if (group === pointedAt) return;
  pointedAt = group;
  highlight();
}

function toggle(group) {
  if (group !== null) boxes[group].checked = !boxes[group].checked;
  highlight();
}

function addChart(metrics, first) {
  const figure = document.getElementById("chart").content.firstElementChild.cloneNode(true);
  document.getElementById("charts").append(figure);
  const chart = new Chart(figure, data);
  for (const metric of metrics) chart.metric.add(new Option(metric, metric));
  chart.metric.value = first;
  // One run that diverged would flatten all the others on a linear scale.
  const chooseScale = () => (chart.log.checked = spansDecades(chart.metric.value));
  chooseScale();
  chart.metric.addEventListener("change", chooseScale);
  const redraw = () => {
    chart.draw();
    highlight();
  };
  figure.addEventListener("change", redraw);
  chart.svg.addEventListener("pointermove", (event) => pointAt(chart.point(event)));
  chart.svg.addEventListener("click", (event) => toggle(chart.point(event)));
  chart.svg.addEventListener("pointerleave", () => {
    chart.tip.hidden = true;
    pointAt(null);
  });
  return redraw;
}

function spansDecades(metric) {
  const values = data.runs
    .flatMap((run) => (Object.hasOwn(run.curves, metric) ? run.curves[metric] : []))
    .map(([, value]) => value)
    .sort((a, b) => a - b);
  return values[0] > 0 && values.at(-1) > 30 * values[values.length >> 1];
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
document.querySelector("#groups th").setAttribute("aria-sort", "ascending");

for (const row of document.querySelectorAll("tr[data-group]")) {
  const group = Number(row.dataset.group);
  row.addEventListener("pointerenter", () => pointAt(group));
  row.addEventListener("pointerleave", () => pointAt(null));
  // A checkbox has already toggled itself.
  row.addEventListener("click", (event) => toggle(event.target === boxes[group] ? null : group));
}

const metrics = [...new Set(data.runs.flatMap((run) => Object.keys(run.curves)))].sort();
if (metrics.length) {
  document.getElementById("curves").hidden = false;
  const preferred = new Set([data.rankedOn, "train/loss", ...metrics]);
  const shown = [...preferred].filter((metric) => metrics.includes(metric)).slice(0, 2);
  const redraws = shown.map((metric) => addChart(metrics, metric));
  const redrawAll = () => redraws.forEach((redraw) => redraw());
  redrawAll();
  addEventListener("resize", redrawAll);
}

// Filtering, sorting and the case detail view. A chart is drawn only when it enters the viewport.
// An element's data-case attribute lists the indices of its cases in data.cases.
"use strict";

const queryOne = (selector, root = document) => root.querySelector(selector);
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const data = JSON.parse(queryOne("#data").textContent);
const filters = queryOne("#filters");
const FACETS = ["outcome", "engine", "device", "model"];
const SPARKLINE_RUN_COUNT = 40;
const setups = [...new Set(data.cases.filter((caseData) => caseData.frontier_point).map((caseData) => caseData.setup))].sort();
let timeline = null; // The chart data of the case in the detail view.

const getCases = (element) => element.closest("[data-case]")?.dataset.case.split(" ").map((index) => data.cases[index]) ?? [];

function matchesFilters(caseData) {
  const terms = filters.elements.text.value.toLowerCase().split(/\s+/);
  const text = `${caseData.name} ${caseData.setup} ${caseData.model}`.toLowerCase();
  return terms.every((term) => text.includes(term)) && FACETS.every((facet) => ["", caseData[facet]].includes(filters.elements[facet].value));
}

// Charts

const plotlyLoaded = new Promise((resolve) => document.addEventListener("DOMContentLoaded", resolve));
const viewportObserver = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      viewportObserver.unobserve(target);
      plotlyLoaded.then(() => setTimeout(drawChart, 0, target));
    }
  },
  { rootMargin: "50px" },
);

function drawChart(element) {
  if (!element.offsetParent) return viewportObserver.observe(element); // Hidden or removed since it was scheduled.
  const cases = getCases(element).filter(matchesFilters);
  const [caseData] = getCases(element);
  const metricName = element.dataset.metric ?? queryOne("#metric")?.value;
  const series = data.series[cases[0]?.series];
  const inputs = { cases, caseData, setups, series, metricName, timeline, metric: data.metrics[metricName], runs: data.runs, currentRunIndex: data.current_run_index };
  const chart = CHART_BUILDERS[element.dataset.chart](inputs);
  Plotly.purge(element);
  element.textContent = chart ? "" : "Not measured.";
  if (chart) Plotly.newPlot(element, chart.traces, chart.layout, { responsive: true, displayModeBar: false });
}

function redrawCharts(selector) {
  for (const element of queryAll(`${selector} .chart`)) {
    viewportObserver.unobserve(element);
    viewportObserver.observe(element);
  }
}

function drawSparkline(svg) {
  const series = data.series[getCases(svg)[0].series];
  const allValues = series?.metrics.output_tok_s?.values ?? [];
  const indices = [...allValues.keys()].filter((index) => allValues[index] !== null).slice(-SPARKLINE_RUN_COUNT);
  if (indices.length < 2) return;
  const values = indices.map((index) => allValues[index]);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  // The y range spans at least 20% of the maximum, so that noise does not look like a change.
  const span = Math.max(high - low, 0.2 * high) || 1;
  const points = values.map((value, i) => `${(120 * i) / (values.length - 1)},${13 - (26 * (value - (low + high) / 2)) / span}`);
  const currentPoint = points[indices.findIndex((index) => series.run_indices[index] === data.current_run_index)];
  svg.firstChild.setAttribute("d", `M${points.join("L")}`);
  if (currentPoint) svg.lastChild.setAttribute("d", `M${currentPoint}h0`);
}

// Filters and lists

function applyFilters() {
  const matchingCases = new Set(data.cases.filter(matchesFilters));
  const hasMatchingCase = (element) => getCases(element).some((caseData) => matchingCases.has(caseData));
  for (const option of queryAll("#selected-case option")) option.hidden = !hasMatchingCase(option);
  for (const list of queryAll("[data-page-size]")) {
    const cards = [...list.children].filter(hasMatchingCase);
    const visibleCards = new Set(cards.slice(0, Number(list.dataset.pageSize)));
    for (const card of list.children) card.hidden = !visibleCards.has(card);
    const showMoreButton = queryOne(".show-more", list.closest("section"));
    showMoreButton.hidden = visibleCards.size === cards.length;
    showMoreButton.textContent = `Show more (${cards.length - visibleCards.size} left)`;
  }
  for (const tile of queryAll(".tile")) tile.ariaPressed = tile.dataset.outcome === filters.elements.outcome.value;
  const rows = queryAll("#cases tbody tr");
  queryOne("#case-count").textContent = `${rows.filter(hasMatchingCase).length} of ${rows.length}`;
  if (!queryOne("#selected-case option:checked:not([hidden])")) openCase(queryOne("#selected-case option:not([hidden])")?.value ?? "");
  redrawCharts("#frontiers");
}

function sortCases(heading) {
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of queryAll("#cases th")) other.ariaSort = null;
  heading.ariaSort = direction > 0 ? "ascending" : "descending";
  const getSortKey = (row) => row.cells[heading.cellIndex].dataset.sort;
  const compareKeys = heading.cellIndex ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  // A missing value is not zero: sort it last in both directions.
  const rows = queryAll("#cases tbody tr").sort((a, b) => !getSortKey(a) - !getSortKey(b) || direction * compareKeys(getSortKey(a), getSortKey(b)));
  queryOne("#cases tbody").append(...rows);
  applyFilters();
}

function openCase(index) {
  for (const element of queryAll("#case-detail .js-plotly-plot")) Plotly.purge(element);
  queryOne("#selected-case").value = index;
  queryOne("#case-detail").innerHTML = queryOne(`#case-${index}`)?.textContent ?? "No case to show.";
  timeline = JSON.parse(queryOne(`#timeline-${index}`)?.textContent ?? "null");
  redrawCharts("#case-detail");
}

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  redrawCharts("main");
}

// Event handlers

const CLICK_HANDLERS = {
  "[data-open]": (button) => {
    openCase(button.dataset.open);
    queryOne("#detail").scrollIntoView();
  },
  ".tile": (tile) => {
    filters.elements.outcome.value = tile.ariaPressed === "true" ? "" : tile.dataset.outcome;
    applyFilters();
  },
  ".show-more": (button) => {
    queryOne("[data-page-size]", button.closest("section")).dataset.pageSize *= 4;
    applyFilters();
  },
  "[data-copy]": (button) => {
    // navigator.clipboard is missing on plain HTTP, where CI servers often serve artifacts.
    getSelection().selectAllChildren(button.previousElementSibling);
    document.execCommand("copy");
  },
  "#cases th button": (button) => sortCases(button.parentElement),
  "#theme": () => setTheme(document.documentElement.dataset.theme !== "dark"),
};

document.addEventListener("click", (event) => {
  for (const [selector, handleClick] of Object.entries(CLICK_HANDLERS)) {
    const element = event.target.closest?.(selector);
    if (element) handleClick(element);
  }
});
filters.addEventListener("input", applyFilters);
filters.addEventListener("submit", (event) => event.preventDefault());
queryOne("#metric")?.addEventListener("change", () => redrawCharts("#trends"));
queryOne("#selected-case").addEventListener("change", (event) => openCase(event.target.value));

for (const facet of FACETS) {
  const values = [...new Set(data.cases.map((caseData) => caseData[facet]))].filter(Boolean).sort();
  filters.elements[facet].append(...values.map((value) => new Option(value, value)));
}
queryAll(".sparkline").forEach(drawSparkline);
openCase(queryOne("#selected-case").value);
applyFilters();
setTheme(matchMedia("(prefers-color-scheme: dark)").matches);

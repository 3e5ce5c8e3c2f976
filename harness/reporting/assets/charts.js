// One builder per chart type. Each returns plotly traces and a layout, or null if there is no data.
// page.js calls them and draws the result.
"use strict";

const getColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const getSeriesColor = (index) => getColor(`series-${index % 6}`);
const makeTranslucent = (hex) => `${hex}26`;

// Plotly interprets HTML tags in every label. Escape text from recipes and servers with this function,
// and pass it as `text` or `name`, never inside a hovertemplate.
const escapeHtml = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const formatNumber = (value) =>
  value.toLocaleString("en", Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
const formatSignedPercent = (fraction) => `${fraction > 0 ? "+" : ""}${(100 * fraction).toFixed(1)}%`;

function buildAxis(title, settings = {}) {
  return {
    ...(title && { title: { text: escapeHtml(title), font: { size: 11 } } }),
    nticks: 7,
    gridcolor: getColor("line"),
    linecolor: getColor("line"),
    zeroline: false,
    exponentformat: "none",
    separatethousands: true,
    ...settings,
  };
}

function buildChart(traces, xaxis, yaxis, settings = {}) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: getColor("muted") };
  const layout = {
    xaxis,
    yaxis,
    font,
    // Fixed margins: plotly draws a chart twice to compute automatic ones.
    margin: { l: yaxis.title ? 64 : 44, r: 16, t: settings.showlegend ? 36 : 18, b: xaxis.title ? 40 : 22 },
    paper_bgcolor: getColor("card"),
    plot_bgcolor: getColor("card"),
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    hovermode: "closest",
    hoverlabel: { bgcolor: getColor("inset"), bordercolor: getColor("line"), align: "left", namelength: -1, font: { ...font, color: getColor("text") } },
    ...settings,
  };
  return { traces, layout };
}

const buildVerticalLine = (x, dash, colorName) => ({
  type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { dash, width: 1, color: getColor(colorName) },
});
const buildAnnotation = (x, text, colorName, settings = {}) => ({
  x, text, yref: "paper", y: 1, yanchor: "bottom", borderpad: 0, showarrow: false, font: { color: getColor(colorName) }, ...settings,
});

function buildTrendChart({ series, runs, currentRunIndex, metricName, metric }) {
  const { values, levels, noise, change_points: changePoints } = series?.metrics[metricName] ?? {};
  if (!values) return null;
  const lastIndex = values.length - 1;
  const defaultColor = getSeriesColor(0);
  const getVersion = (index) => series.versions.findLast(([start]) => start <= index)[1];
  const colorNames = series.outcomes.map((outcome) => ({ regressed: "red", invalid: "red", experiment: "muted" })[outcome]);
  const isComparable = series.outcomes.map((outcome) => !["invalid", "error", "experiment"].includes(outcome));
  const hoverTexts = values.map((value, index) => {
    const { started, commit } = runs[series.run_indices[index]];
    const details = [started, commit && `commit ${commit}`, getVersion(index) && `engine ${getVersion(index)}`];
    const summary = `${formatNumber(value ?? NaN)} ${metric.unit}, ${series.outcomes[index].replace("_", " ")}`;
    return [summary, ...details].filter(Boolean).map(escapeHtml).join("<br>");
  });
  const buildPointTrace = (isIncluded, getStyle) => {
    const x = [...values.keys()].filter((index) => values[index] !== null && isIncluded(index));
    return { x, y: x.map((i) => values[i]), text: x.map((i) => hoverTexts[i]), hoverinfo: "text", mode: "markers", cliponaxis: false, ...getStyle(x) };
  };
  const getPointColors = (x) => x.map((index) => (colorNames[index] ? getColor(colorNames[index]) : defaultColor));

  const edges = levels.flatMap(([start], i) => [start - 0.5, (levels[i + 1]?.[0] ?? lastIndex + 1) - 0.5]);
  const buildLevelTrace = (factor, style) => ({
    x: edges, y: levels.flatMap(([, value]) => [value * factor, value * factor]), mode: "lines", hoverinfo: "skip", line: { width: 0 }, ...style,
  });
  const band = noise === null ? [] : [buildLevelTrace(Math.max(1 - 2 * noise, 0)), buildLevelTrace(1 + 2 * noise, { name: "noise", fill: "tonexty", fillcolor: makeTranslucent(defaultColor) })];
  const traces = [
    ...band,
    buildLevelTrace(1, { name: "level", line: { width: 1, color: defaultColor } }),
    buildPointTrace((index) => isComparable[index], (x) => ({ name: "runs", marker: { size: lastIndex > 90 ? 3 : 6, color: getPointColors(x) } })),
    buildPointTrace((index) => !isComparable[index], (x) => ({ name: "excluded", marker: { size: 7, symbol: "circle-open", color: getPointColors(x) } })),
    buildPointTrace((index) => series.run_indices[index] === currentRunIndex, (x) => ({ name: "this run", marker: { size: 13, symbol: "circle-open", color: getPointColors(x) } })),
  ];

  // Runs are evenly spaced, regardless of the time between them. The ticks show their start times.
  const started = series.run_indices.map((index) => runs[index].started);
  const isSingleDay = started[0].slice(0, 10) === started[lastIndex].slice(0, 10);
  const tickvals = [...new Set([0.14, 0.5, 0.86].map((fraction) => Math.round(fraction * lastIndex)))];
  const ticktext = tickvals.map((index) => (isSingleDay ? started[index].slice(11, 16) : started[index].slice(0, 10)));
  const getChangeColorName = (change) => (!metric.better ? "muted" : change > 0 === (metric.better === "higher") ? "green" : "red");
  const margin = 0.5 + lastIndex / 50;
  // The y range extends at least 10% above and below the level, so that noise does not look like a change.
  const include = levels.flatMap(([, value]) => [0.9 * value, 1.1 * value]);
  const xaxis = buildAxis("", { tickvals, ticktext, tickangle: 0, showgrid: false, range: [-margin, lastIndex + margin] });
  return buildChart(traces, xaxis, buildAxis(`${metric.title}, ${metric.unit}`, include.length ? { autorangeoptions: { include } } : {}), {
    shapes: [
      ...series.versions.slice(1).map(([start]) => ({ ...buildVerticalLine(start - 0.5, "dot", "muted"), opacity: 0.5 })),
      ...changePoints.map(([start, change]) => buildVerticalLine(start - 0.5, "dash", getChangeColorName(change))),
    ],
    annotations: changePoints.slice(-6).map(([start, change]) => buildAnnotation(start - 0.5, formatSignedPercent(change), getChangeColorName(change))),
  });
}

function buildFrontierChart({ cases, setups }) {
  const traces = [];
  setups.forEach((setup, index) => {
    const points = cases
      .filter((caseData) => caseData.setup === setup)
      .map((caseData) => ({ ...caseData.frontier_point, name: caseData.name, is_from_history: caseData.is_from_history }))
      .sort((a, b) => a.load - b.load);
    if (!points.length) return;
    const getCoordinates = (subset) => ({ x: subset.map((point) => point.user_tok_s), y: subset.map((point) => point.output_tok_s), legendgroup: `${index}` });
    // The line joins the highest throughput at each concurrency. Rates are not comparable with concurrencies.
    const closedLoopPoints = points.filter((point) => !point.is_open_loop);
    const bestPoints = closedLoopPoints.filter((point) => !closedLoopPoints.some((other) => other.load === point.load && other.output_tok_s > point.output_tok_s));
    traces.push({ ...getCoordinates(bestPoints), mode: "lines", hoverinfo: "skip", showlegend: false, line: { color: getSeriesColor(index), width: 1.5 } });
    traces.push({
      ...getCoordinates(points),
      name: escapeHtml(setup),
      mode: "markers+text",
      cliponaxis: false,
      text: points.map((point) => point.label),
      textposition: "top right",
      hoverinfo: "text",
      hovertext: points.map((point) =>
        [point.name, setup, point.load_label, `${formatNumber(point.output_tok_s)} tok/s total`, `${formatNumber(point.user_tok_s)} tok/s per user`].map(escapeHtml).join("<br>")),
      marker: { size: 8, color: getSeriesColor(index), symbol: points.map((point) => `${point.is_open_loop ? "diamond" : "circle"}${point.is_from_history ? "-open" : ""}`) },
    });
  });
  const fromZero = { rangemode: "tozero" };
  return buildChart(traces, buildAxis("Per-user throughput, tok/s", fromZero), buildAxis("Output throughput, tok/s", fromZero), { showlegend: true });
}

function buildHistogramChart({ timeline, metricName }) {
  const { edges, counts, is_log_scale: isLogScale, percentiles } = timeline.requests.histograms[metricName];
  const outline = {
    x: counts.flatMap((_, bin) => [edges[bin], edges[bin + 1]]),
    y: counts.flatMap((count) => [count, count]),
    text: counts.flatMap((count, bin) => Array(2).fill(`${formatNumber(count)} from ${formatNumber(edges[bin])} to ${formatNumber(edges[bin + 1])} ms`)),
    hoverinfo: "text",
    mode: "lines",
    fill: "tozeroy",
    fillcolor: makeTranslucent(getSeriesColor(0)),
    line: { color: getSeriesColor(0), width: 1.5 },
  };
  const scale = isLogScale ? { type: "log", dtick: edges.at(-1) / edges[0] < 1000 ? "D2" : 1, minorloglabels: "complete" } : {};
  return buildChart([outline], buildAxis("ms", { showgrid: false, ...scale }), buildAxis("Requests", { rangemode: "tozero" }), {
    hovermode: "x",
    shapes: Object.values(percentiles).map((value) => buildVerticalLine(value, "dot", "text")),
    // On a log axis, plotly positions an annotation by its logarithm, but a shape by its value.
    annotations: Object.entries(percentiles).map(([label, value], i) => buildAnnotation(isLogScale ? Math.log10(value) : value, label, "text", { xanchor: i ? "left" : "right" })),
  });
}

function buildRequestsChart({ timeline }) {
  const { number: numbers, ok, sent_s, first_token_s, ended_s } = timeline.requests.sample;
  const rows = [...numbers.keys()];
  const width = Math.max(1, Math.min(8, 180 / rows.length));
  const buildSpanTrace = (name, startTimes, endTimes, color) => ({
    name,
    x: rows.flatMap((row) => [startTimes[row], endTimes[row], null]),
    y: rows.flatMap((row) => [numbers[row], numbers[row], null]),
    mode: "lines",
    line: { color, width },
    hovertemplate: "request %{y} at %{x} s<extra></extra>",
  });
  const failedRows = rows.filter((row) => !ok[row]);
  const traces = [
    buildSpanTrace("Waiting for the first token", sent_s, first_token_s, getSeriesColor(1)),
    buildSpanTrace("Decoding", first_token_s, ended_s, getSeriesColor(0)),
    { name: "Failed", x: failedRows.map((row) => ended_s[row]), y: failedRows.map((row) => numbers[row]), mode: "markers", marker: { symbol: "x", color: getColor("red") } },
  ];
  return buildChart(traces, buildAxis("Seconds", { rangemode: "tozero" }), buildAxis("Request", { autorange: "reversed", showgrid: false }), { showlegend: true });
}

function buildInFlightChart({ timeline }) {
  const { time_s, waiting, decoding } = timeline.requests.in_flight;
  const buildAreaTrace = (name, y, color) => ({ name, x: time_s, y, stackgroup: "all", mode: "lines", line: { color, width: 1 }, fillcolor: `${color}66` });
  const traces = [buildAreaTrace("Decoding", decoding, getSeriesColor(0)), buildAreaTrace("Waiting for the first token", waiting, getSeriesColor(1))];
  return buildChart(traces, buildAxis("Seconds", { showgrid: false }), buildAxis("Requests"), { showlegend: true, hovermode: "x unified" });
}

function buildGpuChart({ timeline, metricName }) {
  const devices = timeline.gpus[metricName];
  const traces = devices.map(({ device, time_s, values }, index) => ({
    name: escapeHtml(device), hovertemplate: "%{y}", x: time_s, y: values, mode: time_s.length > 1 ? "lines" : "markers", line: { color: getSeriesColor(index), width: 1.5 },
  }));
  return buildChart(traces, buildAxis("Seconds", { showgrid: false }), buildAxis("", { rangemode: "tozero" }), { hovermode: "x unified" });
}

function buildGraphSizesChart({ timeline }) {
  // Padding is largest for a batch just above a graph size, and zero at the next graph size.
  const sizes = timeline.shapes.graph_sizes;
  const vertices = sizes.flatMap((size, i) => [[(sizes[i - 1] ?? 0) + 1, size], [size, size]]);
  const padding = {
    x: vertices.map(([batch]) => batch),
    y: vertices.map(([batch, size]) => (timeline.shapes.is_padded ? size - batch : 0)),
    mode: "lines",
    fill: "tozeroy",
    fillcolor: makeTranslucent(getSeriesColor(1)),
    line: { color: getSeriesColor(1), width: 1 },
    hovertemplate: "a batch of %{x} is padded by %{y}<extra></extra>",
  };
  const graphMarkers = {
    x: sizes, y: sizes.map(() => 0), mode: "markers", cliponaxis: false, marker: { color: getSeriesColor(0), size: 7 },
    hovertemplate: "a graph for %{x}<extra></extra>",
  };
  const maxPadding = Math.max(...padding.y);
  const yaxis = buildAxis("Padding rows", { range: [0, Math.max(maxPadding, 1) * 1.05], dtick: Math.ceil((maxPadding + 1) / 5) });
  return buildChart([padding, graphMarkers], buildAxis("Batch size", { showgrid: false }), yaxis);
}

function buildBucketsChart({ timeline }) {
  const buildPhaseTrace = (name, marker) => {
    const shapes = timeline.shapes[`${name}_buckets`];
    return { name, x: shapes.map(([, seq]) => seq), y: shapes.map(([batch]) => batch), mode: "markers", marker, hovertemplate: "batch %{y}, %{x} tokens" };
  };
  const traces = [buildPhaseTrace("prompt", { symbol: "square-open", size: 10, color: getSeriesColor(1) }), buildPhaseTrace("decode", { size: 6, color: getSeriesColor(0) })];
  return buildChart(traces, buildAxis("Tokens", { rangemode: "tozero" }), buildAxis("Batch size", { rangemode: "tozero" }), { showlegend: true });
}

const VERDICT_COLOR_NAMES = { regressed: "red", improved: "green", inconclusive: "amber", unchanged: "series-0" };
const buildChangeAxis = (metric, include) =>
  buildAxis(`${metric.title}, change`, { tickformat: "+.1~%", zeroline: true, zerolinecolor: getColor("muted"), autorangeoptions: { include } });
const buildBand = (colorName, bounds) => ({ type: "rect", layer: "below", line: { width: 0 }, fillcolor: makeTranslucent(getColor(colorName)), ...bounds });

function buildPairChangesChart({ caseData, metricName }) {
  const { metric, baseline, candidate, verdict, change, interval, tolerance_band: band } = caseData.pairs[metricName];
  const indices = [...baseline.keys()].filter((index) => baseline[index] && candidate[index] !== null);
  const changes = indices.map((index) => candidate[index] / baseline[index] - 1);
  const tickStep = Math.ceil(baseline.length / 6);
  const pairTicks = [...baseline.keys()].map((index) => index + 1).filter((number) => number % tickStep === 0);
  const estimateX = baseline.length + 1.25 * tickStep;
  const color = getColor(VERDICT_COLOR_NAMES[verdict] ?? "muted");
  const pairs = {
    name: "pairs", x: indices.map((index) => index + 1), y: changes, mode: "markers", marker: { size: 7, color: getColor("muted") },
    hoverinfo: "text", text: indices.map((index, i) => `pair ${index + 1}: ${formatSignedPercent(changes[i])}`),
  };
  const estimate = {
    name: "estimate", x: [estimateX], y: [change], mode: "markers", marker: { size: 11, symbol: "diamond", color },
    hoverinfo: "text", text: [`${formatSignedPercent(change)}${interval ? `, 95% interval ${interval.map(formatSignedPercent).join(" to ")}` : ""}`],
    ...(interval && { error_y: { array: [interval[1] - change], arrayminus: [change - interval[0]], color, width: 6 } }),
  };
  const xaxis = buildAxis("Pair", { tickvals: [...pairTicks, estimateX], ticktext: [...pairTicks, "estimate"], tickangle: 0, showgrid: false, range: [0.5, estimateX + 0.6 * tickStep] });
  return buildChart([pairs, estimate], xaxis, buildChangeAxis(metric, (band ?? [0]).map((bound) => 1.3 * bound)), {
    shapes: band ? [buildBand("series-0", { xref: "paper", x0: 0, x1: 1, y0: band[0], y1: band[1] })] : [],
  });
}

function buildPairValuesChart({ caseData, metricName }) {
  const { metric, baseline, candidate } = caseData.pairs[metricName];
  // The baseline starts first in pairs 1, 3, 5 and so on.
  const traces = Object.entries({ baseline, candidate }).map(([name, values], side) => ({
    name, x: values.map((_, index) => 2 * index + 1 + ((index + side) % 2)), y: values, mode: "lines+markers",
    line: { color: getSeriesColor(side), width: 1 }, marker: { size: 7, symbol: side ? "square" : "circle" }, hovertemplate: "start %{x}: %{y:,.4~r}",
  }));
  // The y range extends at least 5% above and below the values, so that noise does not look like drift.
  const include = [...baseline, ...candidate].filter(Boolean).flatMap((value) => [0.95 * value, 1.05 * value]);
  const xaxis = buildAxis("Start", { showgrid: false, dtick: Math.ceil(baseline.length / 4) });
  return buildChart(traces, xaxis, buildAxis(`${metric.title}, ${metric.unit}`, { autorangeoptions: { include } }), { showlegend: true });
}

function buildBisectionChart({ caseData }) {
  const { metric, revisions, revision_count: revisionCount, first_bad: firstBad } = caseData.bisection;
  const getPositions = (subset) => subset.map((revision) => revision.position);
  // Changes are relative to the good end, so its own is zero.
  const getChange = (revision) => revision.median_change ?? (revision.position ? null : 0);
  const measured = revisions.filter((revision) => getChange(revision) !== null);
  const skipped = revisions.filter((revision) => revision.is_skipped);
  const remaining = getPositions(revisions.filter((revision) => revision.is_remaining));
  const traces = [
    { name: "pair", x: measured.flatMap(({ changes, position }) => changes.map(() => position)), y: measured.flatMap(({ changes }) => changes), mode: "markers", hoverinfo: "skip", marker: { size: 4, color: getColor("muted") } },
    {
      name: "median", x: getPositions(measured), y: measured.map(getChange), mode: "markers", hoverinfo: "text",
      text: measured.map((revision) => `${escapeHtml(revision.label)}<br>${formatSignedPercent(getChange(revision))}`),
      marker: { size: 10, symbol: "diamond", color: measured.map((revision) => getColor(firstBad && revision.is_remaining ? "red" : "series-0")) },
    },
    { name: "skipped", x: getPositions(skipped), y: skipped.map(() => 0), mode: "markers", hoverinfo: "text", text: skipped.map(({ label }) => escapeHtml(label)), marker: { size: 8, symbol: "x", color: getColor("amber") } },
  ];
  const [x0, x1] = [remaining[0] - 0.5, remaining.at(-1) + 0.5];
  const isOnRight = x0 + x1 > revisionCount;
  const label = buildAnnotation(isOnRight ? x0 : x1, firstBad ? escapeHtml(firstBad) : "remaining range", "red", { yanchor: "top", xanchor: isOnRight ? "right" : "left", borderpad: 3 });
  const margin = 0.5 + revisionCount / 50;
  const xaxis = buildAxis("Revisions after the good end", { showgrid: false, dtick: Math.ceil(revisionCount / 8), range: [-margin, revisionCount - 1 + margin] });
  const include = measured.map((revision) => 1.3 * getChange(revision));
  return buildChart(traces, xaxis, buildChangeAxis(metric, include), { showlegend: true, shapes: [buildBand("red", { x0, x1, yref: "paper", y0: 0, y1: 1 })], annotations: [label] });
}

const CHART_BUILDERS = {
  trend: buildTrendChart, frontier: buildFrontierChart, histogram: buildHistogramChart, requests: buildRequestsChart,
  inFlight: buildInFlightChart, gpu: buildGpuChart, graphs: buildGraphSizesChart, buckets: buildBucketsChart,
  pairChanges: buildPairChangesChart, pairValues: buildPairValuesChart, bisection: buildBisectionChart,
};

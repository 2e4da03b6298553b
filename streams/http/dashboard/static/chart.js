// A line chart of the last few minutes, with a headline value and a legend.

import { createElement, createSvg, setCssVariable } from "./dom.js";
import { formatTime } from "./format.js";

const HEIGHT = 116;
const MARGIN = { left: 52, right: 6, top: 8, bottom: 20 };
const MAX_GAP_SECONDS = 7; // a longer interval between two points splits a line
const MIN_WINDOW_SECONDS = 60;
const MAX_LEGEND_ENTRIES = 5;

/**
 * Draw `lines` in `figure`. Each is `{ name, colour, points }`, with `[epoch seconds, value]` points, oldest first.
 * A line with `isBaseline` is dashed, and a line's `summary` follows its name in the legend.
 */
export function drawChart(
  figure,
  { title, headline, caption, lines, format, endTime, endLabel, windowSeconds, minAxisLimit },
) {
  const width = figure.clientWidth - 2 * parseFloat(getComputedStyle(figure).paddingLeft);
  const limit = roundAxisLimit(
    Math.max(minAxisLimit, ...lines.flatMap((line) => line.points.map(([, value]) => value))),
  );
  const seconds = Math.max(MIN_WINDOW_SECONDS, Math.ceil(windowSeconds / 60) * 60);
  const toX = (time) =>
    MARGIN.left + (width - MARGIN.left - MARGIN.right) * Math.max(0, 1 - (endTime - time) / seconds);
  const toY = (value) => MARGIN.top + (HEIGHT - MARGIN.top - MARGIN.bottom) * (1 - value / limit);
  const yAxis = [0, limit / 2, limit].flatMap((value) => [
    createSvg("line", { class: "grid", x1: MARGIN.left, x2: toX(endTime), y1: toY(value), y2: toY(value) }),
    createSvg("text", { x: MARGIN.left - 8, y: toY(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
  ]);
  const xAxis = [
    createSvg("text", { x: MARGIN.left, y: HEIGHT - 3 }, `${seconds / 60} min earlier`),
    createSvg("text", { x: toX(endTime), y: HEIGHT - 3, "text-anchor": "end" }, endLabel),
  ];
  const series = lines.map((line) => createSeries(line, toX, toY, format));
  const legend = lines
    .slice(-MAX_LEGEND_ENTRIES)
    .map(({ colour, name, summary, isBaseline }) =>
      createElement(isBaseline ? "span.baseline" : "span", createSwatch(colour), name, summary && ` ${summary}`),
    );
  const svgAttributes = { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": title };
  figure.replaceChildren(
    createElement("figcaption", createElement("h2", title)),
    createElement("p", createElement("strong", headline), createElement("span.note", caption)),
    createSvg("svg", svgAttributes, ...yAxis, ...xAxis, ...series),
    createElement("div.legend", ...legend),
  );
}

export const createSwatch = (colour) => setCssVariable(createElement("i.swatch"), "colour", colour);

function createSeries({ name, colour, points, isBaseline }, toX, toY, format) {
  const paths = splitAtGaps(points).flatMap((segment) => {
    const pathData = `M${segment.map(([time, value]) => `${toX(time)},${toY(value)}`).join("L")}`;
    return [
      createSvg("path", { class: "area", d: `${pathData}V${toY(0)}H${toX(segment[0][0])}Z` }),
      createSvg("path", { class: "line", d: `${pathData}h0` }), // h0 makes a single point visible as a dot
    ];
  });
  const markers = points.map(([time, value]) => {
    const tooltip = createSvg("title", {}, `${name}: ${format(value)} at ${formatTime(time)}`);
    return createSvg("circle", { cx: toX(time), cy: toY(value), r: 4 }, tooltip);
  });
  return setCssVariable(
    createSvg("g", isBaseline ? { class: "baseline" } : {}, ...paths, ...markers),
    "colour",
    colour,
  );
}

function splitAtGaps(points) {
  const segments = [];
  points.forEach((point, index) => {
    if (!index || point[0] - points[index - 1][0] > MAX_GAP_SECONDS) segments.push([]);
    segments.at(-1).push(point);
  });
  return segments;
}

/** Round `value` up to a number whose half is also round, since the middle grid line has a label. */
function roundAxisLimit(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * [1, 2, 4, 6, 8, 10].find((factor) => factor * magnitude >= value);
}

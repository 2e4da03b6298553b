// Renders the business report: the results of each experiment, and what each placement earned.

import { createElement, getById, renderList, renderReadError } from "./dom.js";
import { formatAge, formatCount, formatDate } from "./format.js";

const NO_REPORT_TEXT = "None yet. A running trainer saves one once requests have a placement.";

export function renderReport({ value: report, error }) {
  renderReadError(getById("report-error"), "The report", error);
  getById("report-date").textContent = report ? describeReport(report) : error ? "" : NO_REPORT_TEXT;
  const placementSections = report?.placements.length ? [[report.placements, report.placement_count]] : [];
  renderList(getById("placements"), placementSections, (section) => createPlacementSection(...section));
  renderList(getById("experiments"), report?.experiments ?? [], createExperimentSection);
}

function describeReport({ timestamp, attribution_window }) {
  return `As of ${formatDate(timestamp)} (${formatAge(timestamp)}), for all workers. Attribution window: ${attribution_window}.`;
}

function createPlacementSection(rows, placementCount) {
  const isTruncated = rows.length < placementCount;
  const note =
    isTruncated &&
    createElement("span.note", `the ${rows.length} largest of ${formatCount(placementCount, "placement")}`);
  return createElement(
    "div",
    createElement("header", createElement("h3", "Placements"), note),
    createTable(rows, "Placements"),
  );
}

function createExperimentSection(experiment) {
  const { name, has_leader, has_sample_ratio_mismatch, variants, lifts } = experiment;
  const header = createElement(
    "header",
    createElement("h3", "Experiment ", createElement("bdi", name)),
    has_sample_ratio_mismatch && createElement("span.badge.failure", "sample-ratio mismatch"),
    has_leader && createElement("span.badge.success", "significant"),
    createElement("span.note", `${formatDate(experiment.start_time)} to ${formatDate(experiment.end_time)}`),
  );
  return createElement(
    "div",
    header,
    createElement(has_sample_ratio_mismatch ? "p.verdict.error" : "p.verdict", experiment.verdict),
    createElement("div.tables", createTable(variants, "Variants"), lifts.length > 0 && createTable(lifts, "Lifts")),
    createElement("p.note", experiment.lift_note),
  );
}

/** Each of `rows` maps a heading to text, and begins with the row's name. The table scrolls if it is too wide. */
function createTable(rows, label) {
  const headings = Object.keys(rows[0]).map((heading) => createElement("th", heading));
  const head = createElement("thead", createElement("tr", ...headings));
  const table = createElement("table", head, createElement("tbody", ...rows.map(createTableRow)));
  return Object.assign(createElement("div.scrollable", table), { tabIndex: 0, role: "group", ariaLabel: label });
}

function createTableRow(row) {
  const [[, name], ...figures] = Object.entries(row);
  const cells = figures.map(([heading, text]) => {
    const cell = createElement("td", text);
    cell.dataset.heading = heading; // a narrow page shows it above the figure
    return cell;
  });
  return createElement("tr", createElement("th", createElement("bdi", name)), ...cells);
}

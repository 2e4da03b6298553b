// Renders a feed's releases and its rollout log.

import { createSwatch } from "./chart.js";
import { createElement, getById, renderList, renderReadError } from "./dom.js";
import { formatMetric, formatPercent, formatTime } from "./format.js";

const SERIES_COLOUR_COUNT = 5;
const OFFLINE_METRICS = /^((recall|mrr|ndcg)@\d+|rmse)$/;
const HIT_RATE_LABELS = {
  published_hit_rate: "published",
  online_hit_rate: "without ranker",
  popularity_hit_rate: "popularity",
  shadow_hit_rate: "as a shadow",
};
const BADGE_STYLES = {
  live: "success",
  canary: "warning",
  shadow: "accent",
  rejected: "failure",
  rolled_back: "failure",
};
const colours = new Map(); // by release id

/** Assign colours in round-robin order, so that consecutive releases differ. */
export function getReleaseColour(releaseId) {
  if (!colours.has(releaseId)) colours.set(releaseId, `var(--series-${colours.size % SERIES_COLOUR_COUNT})`);
  return colours.get(releaseId);
}

export const abbreviateReleaseId = (releaseId) => releaseId.split("-").at(-1);

export function renderReleases({ value, error }, feed) {
  const { releases, changes } = value?.[feed.name] ?? { releases: [], changes: [] };
  const rows = releases.map(([id, status]) => ({ ...status, id, badge: selectBadge(id, status.state, feed) }));
  renderReadError(getById("store-error"), "The store", error);
  renderList(getById("releases"), rows, createReleaseRow, value && "None yet, so this feed serves trending items.");
  renderList(getById("rollout-log"), changes, createChangeRow, value && "Nothing has been rolled out yet.");
}

const describeState = (state) => ({ text: state.replace("_", " "), style: BADGE_STYLES[state] ?? "neutral" });
const createBadge = ({ text, style }) => createElement(`span.badge.${style}`, text);

/** The rollout log says what should serve. Where the worker could not follow it, the badge says what it does. */
function selectBadge(releaseId, state, { failed_release_ids, serving_release_id }) {
  if (failed_release_ids.includes(releaseId)) return { text: "failed to load", style: "failure" };
  if (releaseId === serving_release_id && state !== "live") return { text: "serving", style: "warning" };
  return describeState(state);
}

function createReleaseRow({ id, badge, reason, metrics }) {
  const offlineTexts = Object.entries(metrics)
    .filter(([name]) => OFFLINE_METRICS.test(name))
    .map(([name, value]) => `${name} ${formatMetric(value)}`);
  const onlineTexts = Object.entries(HIT_RATE_LABELS)
    .filter(([name]) => name in metrics)
    .map(([name, label]) => `${formatPercent(metrics[name])} ${label}`);
  return createElement(
    "div",
    createElement("header", createSwatch(getReleaseColour(id)), createElement("code", id), createBadge(badge)),
    createElement("p", reason),
    createMetricsLine("Live hit rate", onlineTexts),
    createMetricsLine("Offline, on its own test set", offlineTexts),
  );
}

const createMetricsLine = (label, texts) =>
  texts.length > 0 && createElement("p.note", `${label}: ${texts.join(" · ")}`);

function createChangeRow({ timestamp, release_id, state, reason }) {
  const time = createElement("time.note", formatTime(timestamp));
  const header = createElement("header", createElement("code", release_id), createBadge(describeState(state)), time);
  return createElement("div", header, createElement("p", reason));
}

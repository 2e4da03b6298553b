// Draws a feed's hit rate: a line for each release, and baselines without the online ranker and of popularity.

import { drawChart } from "./chart.js";
import { getById } from "./dom.js";
import { formatPercent } from "./format.js";
import { abbreviateReleaseId, getReleaseColour } from "./releases.js";
import { SAMPLES_PER_MINUTE, getRatio, listPoints, sumIncreases } from "./samples.js";

const SAMPLES_PER_POINT = 3; // the worker updates its hit counters on another timer, which one sample may miss
// Each pair is a counter of hits and the counter of its cases.
const PUBLISHED_COUNTERS = ["hits", "judged_clicks"];
const RANKER_BASELINE = { name: "without ranker", colour: "var(--text)", counters: ["release_hits", "judged_clicks"] };
const POPULARITY_BASELINE = {
  name: "popularity",
  colour: "var(--muted)",
  counters: ["popularity_hits", "popularity_cases"],
};

export function drawHitRateChart({ samples, recommendation_count }, feed, timeAxis) {
  const isOfFeed = (labels) => labels.feed === feed.name;
  const isServed = (labels) => isOfFeed(labels) && labels.role !== "shadow";
  const formatLatestRate = (counters) =>
    formatPercent(getRatio(samples.slice(-SAMPLES_PER_MINUTE), ...counters, isServed));
  const allLabels = samples.flatMap((sample) => sample.increases.judged_clicks.map(({ labels }) => labels));
  const releaseLines = [...new Set(allLabels.filter(isOfFeed).map(({ release }) => release))].map((release) => ({
    name: abbreviateReleaseId(release),
    colour: getReleaseColour(release),
    points: listHitRates(samples, PUBLISHED_COUNTERS, (labels) => isOfFeed(labels) && labels.release === release),
  }));
  const baselines = feed.has_online_ranker ? [RANKER_BASELINE, POPULARITY_BASELINE] : [POPULARITY_BASELINE];
  const baselineLines = baselines.map(({ name, colour, counters }) => ({
    name,
    colour,
    summary: formatLatestRate(counters),
    isBaseline: true,
    points: listHitRates(samples, counters, isServed),
  }));
  drawChart(getById("hit-rate"), {
    ...timeAxis,
    title: "Hit rate",
    headline: formatLatestRate(PUBLISHED_COUNTERS),
    caption: `in the top ${recommendation_count}, last minute`,
    lines: [...releaseLines, ...baselineLines],
    format: formatPercent,
    minAxisLimit: 0.1,
  });
}

function listHitRates(samples, [hitCounter, caseCounter], hasLabels) {
  return listPoints(samples, (sample, index) => {
    if (!sumIncreases([sample], caseCounter, hasLabels)) return null;
    const trailingSamples = samples.slice(Math.max(0, index + 1 - SAMPLES_PER_POINT), index + 1);
    return getRatio(trailingSamples, hitCounter, caseCounter, hasLabels);
  });
}

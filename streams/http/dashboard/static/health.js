// Renders the charts and rates from the worker's metrics samples.

import { drawChart } from "./chart.js";
import { createElement, getById } from "./dom.js";
import { formatLatency, formatNumber, formatPercent, formatTime } from "./format.js";
import { drawHitRateChart } from "./hit_rate.js";
import { SAMPLES_PER_MINUTE, getRatio, listPoints, sum, sumIncreases } from "./samples.js";

const getEventRate = (samples) => sumIncreases(samples, "answered") / sum(samples.map((each) => each.duration_seconds));

/** If `isStale`, the time axes end at the time of `status` instead of "now". */
export function renderHealth(status, feed, isStale) {
  const { samples, timestamp, retention_seconds } = status;
  const latestSample = samples.at(-1);
  const windowSeconds = Math.min(retention_seconds, timestamp - (samples[0]?.timestamp ?? timestamp));
  const timeAxis = { endTime: timestamp, endLabel: isStale ? formatTime(timestamp) : "now", windowSeconds };
  const buildLine = (name, colour, getValue) => ({ name, colour, points: listPoints(samples, getValue) });
  drawChart(getById("traffic"), {
    ...timeAxis,
    title: "Traffic",
    headline: formatNumber(getEventRate(samples.slice(-1))),
    caption: "events per second",
    lines: [buildLine("answered", "var(--series-0)", (sample) => getEventRate([sample]))],
    format: formatNumber,
    minAxisLimit: 2,
  });
  drawChart(getById("latency"), {
    ...timeAxis,
    title: "Latency",
    headline: formatLatency(latestSample?.p50_seconds),
    caption: `median; p99 ${formatLatency(latestSample?.p99_seconds)}`,
    lines: [
      buildLine("p99", "var(--series-2)", (sample) => sample.p99_seconds),
      buildLine("median", "var(--series-0)", (sample) => sample.p50_seconds),
    ],
    format: formatLatency,
    minAxisLimit: 0.01,
  });
  drawHitRateChart(status, feed, timeAxis);
  renderRates(samples.slice(-SAMPLES_PER_MINUTE), status.lag, feed);
}

function renderRates(samples, lag, feed) {
  const isOfFeed = (labels) => labels.feed === feed.name;
  const formatRate = (counter) => formatPercent(getRatio(samples, counter, "recommendations", isOfFeed));
  const rates = [
    ["Lag", formatNumber(lag), "unfetched records"],
    ["Fallbacks", formatRate("fallbacks"), "of lists, last minute"],
    ["Unknown items", formatRate("unknown_items"), "of events, last minute"],
    ["Dead letters", formatNumber(sumIncreases(samples, "dead_letters")), "in the last minute"],
  ];
  getById("rates").replaceChildren(
    ...rates.map(([name, value, caption]) => {
      const description = createElement("dd", createElement("strong", value), createElement("span.note", caption));
      return createElement("div", createElement("dt", name), description);
    }),
  );
}

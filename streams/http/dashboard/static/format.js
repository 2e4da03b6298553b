// Formats numbers and times. A value that is not finite is shown as a dash.

const SECONDS_BY_UNIT = { day: 86400, hour: 3600, minute: 60 };

const guardFinite = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const formatDecimal = (value, maximumFractionDigits) => value.toLocaleString("en", { maximumFractionDigits });

export const formatNumber = guardFinite((value) => formatDecimal(value, value < 10 ? 1 : 0));
export const formatPercent = guardFinite((fraction) => `${formatDecimal(fraction * 100, 1)}%`);
export const formatLatency = guardFinite((seconds) =>
  seconds < 1 ? `${formatNumber(seconds * 1000)} ms` : `${formatNumber(seconds)} s`,
);
export const formatPrice = guardFinite((value) => value.toLocaleString("en", { minimumFractionDigits: 2 }));
export const formatMetric = guardFinite((value) => formatDecimal(value, 3));
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatIdentity = (identity) => identity.session_id ?? `User ${identity.user_id}`;

/** Format the time of day, and also the date if it is not today. */
export function formatTime(epochSeconds) {
  const date = new Date(epochSeconds * 1000);
  const dateStyle = date.toDateString() === new Date().toDateString() ? undefined : "medium";
  return date.toLocaleString(undefined, { dateStyle, timeStyle: "medium", hourCycle: "h23" });
}

export function formatDate(epochSeconds) {
  return new Date(epochSeconds * 1000).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "short",
    hourCycle: "h23",
  });
}

export function formatAge(epochSeconds) {
  const ageSeconds = Date.now() / 1000 - epochSeconds;
  const [unit, unitSeconds] = Object.entries(SECONDS_BY_UNIT).find(([, seconds]) => ageSeconds >= seconds) ?? [];
  return unit ? `${formatCount(Math.floor(ageSeconds / unitSeconds), unit)} ago` : "just now";
}

// Aggregates the worker's metrics samples.

export const SAMPLES_PER_MINUTE = 30;

export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Return the increase of `counter` over `samples`, in the series whose labels satisfy `hasLabels`. */
export function sumIncreases(samples, counter, hasLabels = () => true) {
  const series = samples.flatMap((sample) => sample.increases[counter]);
  return sum(series.filter(({ labels }) => hasLabels(labels)).map(({ count }) => count));
}

export function getRatio(samples, numeratorCounter, denominatorCounter, hasLabels) {
  return sumIncreases(samples, numeratorCounter, hasLabels) / sumIncreases(samples, denominatorCounter, hasLabels);
}

/** Return a chart's points for the `samples` at which `getValue(sample, index)` is finite. */
export function listPoints(samples, getValue) {
  const points = samples.map((sample, index) => [sample.timestamp, getValue(sample, index)]);
  return points.filter(([, value]) => Number.isFinite(value));
}

// Renders the status badge and the warnings at the top of the page.

import { getById, renderList } from "./dom.js";
import { formatTime } from "./format.js";

/** `status` is the last that the worker sent, if any. If the latest request failed with `error`, it is out of date. */
export function renderStatus(status, error) {
  const warnings = error ? [describeOutage(status, error)] : status.warnings;
  const [text, state] = error
    ? ["Not responding", "failure"]
    : warnings.length
      ? ["Degraded", "warning"]
      : ["Serving", "success"];
  Object.assign(getById("status"), { textContent: text, className: `badge ${state}` });
  renderList(getById("warnings"), warnings, (warning) => warning);
  document.body.classList.toggle("stale", Boolean(error));
  if (!status) return;
  const partitions = `${status.owned_partition_count} of ${status.partition_count} partitions`;
  getById("scope").textContent = `Charts and rates cover only this worker's ${partitions}.`;
}

function describeOutage(status, error) {
  return status ? `${error.message} The figures below are from ${formatTime(status.timestamp)}.` : error.message;
}

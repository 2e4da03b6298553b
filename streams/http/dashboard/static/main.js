// Polls for each section of the page independently, so that a failure in one does not stop the others.

import { followAddress, readAddress, selectFeed } from "./address.js";
import { fetchDashboardData, pollCachedEndpoint, startPolling } from "./api.js";
import { renderDeadLetters } from "./dead_letters.js";
import { createElement, getById } from "./dom.js";
import { renderHealth } from "./health.js";
import { renderReleases } from "./releases.js";
import { renderReport } from "./report.js";
import { initializeSearch } from "./search.js";
import { initializeSession, loadSessionFromAddress, refreshSession } from "./session.js";
import { initializeSidebar, loadRecentSessionsIfEmpty } from "./sidebar.js";
import { renderStatus } from "./status.js";

const STATUS_TIMEOUT_MS = 5000; // after which a worker that hangs counts as stopped

const feedSelect = getById("feed");
let workerStatus = null; // the last that was received
let workerError = null; // of the latest request for it
let releases = {};

function renderFeed() {
  const feed = workerStatus?.feeds.find(({ name }) => name === readAddress().feed) ?? workerStatus?.feeds[0];
  if (!feed) return;
  if (feed.name !== readAddress().feed) return selectFeed(feed.name); // which calls this function again
  feedSelect.value = feed.name;
  renderHealth(workerStatus, feed, Boolean(workerError));
  renderReleases(releases, feed);
}

async function refreshWorkerStatus() {
  try {
    workerStatus = await fetchDashboardData("worker", {}, { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
    workerError = null;
  } catch (error) {
    workerError = error;
  }
  const feedNames = workerStatus?.feeds.map(({ name }) => name) ?? [];
  if (feedNames.join() !== Array.from(feedSelect.options, (option) => option.value).join()) {
    feedSelect.replaceChildren(...feedNames.map((name) => createElement("option", name)));
  }
  renderStatus(workerStatus, workerError);
  renderFeed();
}

initializeSidebar();
initializeSearch();
initializeSession();
followAddress(loadSessionFromAddress, renderFeed);
addEventListener("resize", renderFeed);
feedSelect.addEventListener("change", () => selectFeed(feedSelect.value));
startPolling(refreshWorkerStatus);
startPolling(() => Promise.all([refreshSession(), loadRecentSessionsIfEmpty()]));
pollCachedEndpoint("report", renderReport);
pollCachedEndpoint("dead-letters", renderDeadLetters);
pollCachedEndpoint("releases", (result) => {
  releases = result;
  renderFeed();
});

// Item search. Selecting a result sends an event for the displayed session.

import { fetchDashboardData } from "./api.js";
import { formatAttributes } from "./cards.js";
import { createElement, getById, renderList } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { enableArrowKeys } from "./keyboard.js";
import { createSendButton } from "./send_buttons.js";
import { sendClick } from "./session.js";

const [input, resultList] = [getById("search"), getById("search-results")];
let controller = new AbortController();

export function initializeSearch() {
  input.addEventListener("input", searchItems);
  input.addEventListener("keydown", (event) => {
    if (event.isComposing || !["ArrowDown", "Enter"].includes(event.key)) return;
    event.preventDefault();
    resultList.querySelector("button")?.focus();
  });
  resultList.addEventListener("keydown", (event) => event.key === "Escape" && clearSearch());
  enableArrowKeys(resultList, input);
}

function clearSearch() {
  input.value = "";
  input.focus();
  searchItems();
}

async function searchItems() {
  controller.abort();
  const { signal } = (controller = new AbortController());
  const query = input.value.trim();
  if (!query) return renderResults([], "");
  try {
    const results = await fetchDashboardData("items", { q: query }, { signal });
    renderResults(results.items, describeMatches(results));
  } catch (error) {
    if (!signal.aborted) renderResults([], error.message);
  }
}

function describeMatches({ items, match_count, has_uncounted_matches }) {
  if (!match_count) return "No item matches.";
  if (items.length === match_count) return formatCount(match_count, "result");
  return `The first ${items.length} of ${has_uncounted_matches ? "over " : ""}${formatNumber(match_count)} results`;
}

function renderResults(items, summary) {
  getById("search-summary").textContent = summary;
  renderList(resultList, items, createResultRow);
}

function createResultRow(item) {
  const soldOutBadge = item.available === false && createElement("span.badge.failure", "sold out");
  const caption = createElement("span.note", formatAttributes(item) || item.item_id, soldOutBadge);
  const selectItem = () => {
    clearSearch();
    sendClick(item);
  };
  return createSendButton("button", selectItem, createElement("b", item.title), caption);
}

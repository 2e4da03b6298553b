// Renders one session or user: its events, its profile and its recommendations.

import { createInteractionChip, createRecommendationCard } from "./cards.js";
import { getById, renderList } from "./dom.js";
import { formatCount, formatIdentity } from "./format.js";

/** The previous session stays in view under its own id, dimmed, until that of `identity` has loaded. */
export function renderLoading(identity) {
  getById("session").ariaBusy = true;
  getById("session-summary").textContent = `Loading ${formatIdentity(identity)}…`;
}

function renderHeader(identity, summary, message) {
  getById("session").ariaBusy = false;
  getById("identity").textContent = formatIdentity(identity);
  getById("session-summary").textContent = summary;
  getById("session-error").textContent = message;
}

function renderWithoutDetails(identity, message) {
  renderHeader(identity, "", message);
  getById("session-details").hidden = true;
  for (const listId of ["interactions", "profile", "recommendations"]) renderList(getById(listId), []);
}

export function renderUnknownIdentity(identity) {
  const [noun, timeout] = identity.session_id ? ["session", "session_timeout"] : ["user", "profile_timeout"];
  renderWithoutDetails(identity, `No such ${noun}. The id has had no event, or none within ${timeout}.`);
}

/** Keep what has been rendered for this `identity`, if anything. */
export function renderSessionError({ identity, isRendered, sendError }, error) {
  if (isRendered) getById("session-error").textContent = sendError || `This may be out of date. ${error.message}`;
  else renderWithoutDetails(identity, error.message);
}

export function renderSession({ identity, sendError }, { response, recommendations, interactions, profile }, onSelect) {
  const isUser = !identity.session_id;
  const summaryParts = [
    !isUser && response.user_id && `user ${response.user_id}`,
    isUser ? formatCount(interactions.length, "recent event") : formatCount(response.session_length, "event"),
    `model ${response.model}`,
    response.release && `release ${response.release}`,
  ];
  const fallbackMessage = response.fallback ? `These recommendations ignore the session: ${response.fallback}.` : "";
  renderHeader(identity, summaryParts.filter(Boolean).join(" · "), sendError || fallbackMessage);
  getById("session-details").hidden = false;
  getById("interactions-note").textContent = isUser ? "across sessions, oldest first" : "oldest first";
  const emptyText = isUser
    ? "None recently. The release knows this user from its training data."
    : "None yet. Click a recommendation below, or search for an item.";
  renderList(getById("interactions"), interactions, createInteractionChip, emptyText);
  renderList(getById("profile"), profile, createInteractionChip);
  getById("profile-section").hidden = !profile.length;
  const placeholder = response.model === "popular" ? "Trending" : "No dominant event";
  const itemsById = new Map([...profile, ...interactions].map((item) => [item.item_id, item]));
  const cards = recommendations.map((item, index) => {
    const explanations = response.why[index].map((each) => ({ ...itemsById.get(each.item_id), ...each }));
    return { item, explanations, placeholder };
  });
  const createCard = (card, index) => createRecommendationCard(card, index, () => onSelect(card.item));
  renderList(getById("recommendations"), cards, createCard, "None yet: there is no release, traffic or catalogue.");
}

// Chooses what the inspector shows: a new session, a recent one, or any session or user by id.

import { openIdentity, openNewSession } from "./address.js";
import { fetchDashboardData } from "./api.js";
import { createButton, createElement, getById, renderList } from "./dom.js";
import { formatCount, formatIdentity } from "./format.js";
import { enableArrowKeys } from "./keyboard.js";

const sessionList = getById("sessions");

export function initializeSidebar() {
  getById("new-session").addEventListener("click", openNewSession);
  getById("refresh-sessions").addEventListener("click", loadRecentSessions);
  getById("lookup").addEventListener("submit", (event) => {
    event.preventDefault();
    const { idType, idValue } = event.target.elements;
    idValue.value = idValue.value.trim();
    if (event.target.reportValidity()) openIdentity({ [idType.value]: idValue.value });
  });
  enableArrowKeys(sessionList);
}

/** Under heavy traffic the list would change on every poll, so a non-empty list is reloaded only on request. */
export async function loadRecentSessionsIfEmpty() {
  if (!sessionList.querySelector("button")) await loadRecentSessions();
}

async function loadRecentSessions() {
  try {
    renderList(sessionList, await fetchDashboardData("sessions"), createSessionRow, "This worker has no sessions.");
  } catch (error) {
    renderList(sessionList, [], createSessionRow, error.message);
  }
}

function createSessionRow({ identity, length, last_interaction }) {
  const caption = createElement("span.note", `${formatCount(length, "event")} · ${last_interaction.title}`);
  return createButton("button", () => openIdentity(identity), createElement("b", formatIdentity(identity)), caption);
}

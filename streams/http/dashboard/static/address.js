// The URL fragment holds the session or user and the feed, so that reload, links and Back all work.

import { generateId } from "./api.js";

const ID_PARAMETERS = ["session_id", "user_id"];
const listeners = [];

/** Return `{ identity, feed, isNew }`. `isNew` means that this page generated the id, which has had no event yet. */
export function readAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const idName = ID_PARAMETERS.find((name) => parameters.get(name));
  const identity = idName && { [idName]: parameters.get(idName) };
  return { identity, feed: parameters.get("feed") ?? "", isNew: Boolean(history.state?.isNew) };
}

function writeAddress(historyMethod, changes) {
  const { identity, feed, isNew } = { ...readAddress(), ...changes };
  history[historyMethod]({ isNew }, "", `#${new URLSearchParams({ ...identity, ...(feed && { feed }) })}`);
}

const generateSession = () => ({ identity: { session_id: generateId(3) }, isNew: true });

function notifyListeners() {
  if (!readAddress().identity) writeAddress("replaceState", generateSession());
  for (const listener of listeners) listener();
}

function navigate(historyMethod, changes) {
  writeAddress(historyMethod, changes);
  notifyListeners();
}

export const openIdentity = (identity) => navigate("pushState", { identity, isNew: false });
export const openNewSession = () => navigate("pushState", generateSession());
export const selectFeed = (feed) => navigate("replaceState", { feed });
export const markSessionStarted = () => writeAddress("replaceState", { isNew: false });

/** Call each of `newListeners` now, and whenever the address changes. */
export function followAddress(...newListeners) {
  listeners.push(...newListeners);
  addEventListener("popstate", notifyListeners);
  notifyListeners();
}

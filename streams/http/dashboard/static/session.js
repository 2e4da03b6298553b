// Loads the session or user in the address, and sends its events.

import { markSessionStarted, readAddress } from "./address.js";
import { fetchDashboardData, generateId, sendEvent, sleep } from "./api.js";
import { getById } from "./dom.js";
import { enableArrowKeys } from "./keyboard.js";
import { setSendingEnabled } from "./send_buttons.js";
import { renderLoading, renderSession, renderSessionError, renderUnknownIdentity } from "./session_view.js";

const DOUBLE_CLICK_MS = 500;

// The state of the session in the address. It is replaced when that changes, so a late response affects only its own.
let view = null;
let latestRequestNumber = 0;
let isSending = false;

const updateSendButtons = () => setSendingEnabled(view.canReceiveEvents && !isSending);

export const initializeSession = () => enableArrowKeys(getById("recommendations"));

export function loadSessionFromAddress() {
  const { identity, feed } = readAddress();
  // `pendingEvent` may still be in Kafka, so every request names it.
  view = { identity, feed, userId: null, pendingEvent: {}, sendError: "", isRendered: false, canReceiveEvents: false };
  updateSendButtons();
  renderLoading(identity);
  loadSession();
}

/** Reload unless a card is hovered or focused, since it must not move while the user is about to select it. */
export async function refreshSession() {
  const isAboutToSelect = view.canReceiveEvents && getById("recommendations").querySelector(":hover, :focus-visible");
  if (!isSending && !isAboutToSelect) await loadSession();
}

/** Send a view of `item`. The buttons stay disabled for DOUBLE_CLICK_MS, since another item takes this one's position. */
export async function sendClick(item) {
  const [senderView, event] = [view, { item_id: item.item_id, event_id: generateId(8) }];
  const minimumDelay = sleep(DOUBLE_CLICK_MS);
  isSending = true;
  updateSendButtons();
  try {
    await sendEvent({ user_id: senderView.userId, ...senderView.identity, ...event });
    Object.assign(senderView, { pendingEvent: event, sendError: "" });
  } catch (error) {
    senderView.sendError = `The event was not acknowledged. ${error.message}`;
  }
  await Promise.all([loadSession(), minimumDelay]);
  isSending = false;
  updateSendButtons();
}

async function loadSession() {
  const requestNumber = ++latestRequestNumber;
  const parameters = { ...view.identity, ...view.pendingEvent, feed: view.feed };
  const details = await fetchDashboardData("visitor", parameters).catch((error) => ({ error }));
  if (requestNumber !== latestRequestNumber) return;
  const { isNew } = readAddress();
  view.canReceiveEvents = !details.error && (details.is_known || isNew);
  updateSendButtons();
  if (details.error) return renderSessionError(view, details.error);
  if (details.is_known && isNew) markSessionStarted();
  if (!details.is_pending) view.pendingEvent = {};
  Object.assign(view, { userId: details.response.user_id, isRendered: true });
  if (view.canReceiveEvents) renderSession(view, details, sendClick);
  else renderUnknownIdentity(view.identity);
}

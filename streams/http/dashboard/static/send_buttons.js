// The buttons that send an event. All are disabled together whenever the displayed session may not receive one.

import { createButton } from "./dom.js";

let isEnabled = false;

/** The `disabled` attribute would take the focus from a button, so this uses `aria-disabled`. */
export function setSendingEnabled(newIsEnabled) {
  isEnabled = newIsEnabled;
  for (const button of document.querySelectorAll(".sends-event")) button.ariaDisabled = !isEnabled;
}

export function createSendButton(selector, onClick, ...children) {
  const button = createButton(`${selector}.sends-event`, () => isEnabled && onClick(), ...children);
  button.ariaDisabled = !isEnabled;
  button.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
  return button;
}

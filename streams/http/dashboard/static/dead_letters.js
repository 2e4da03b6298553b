// Renders the latest dead letters.

import { createElement, getById, renderList, renderReadError } from "./dom.js";
import { formatCount, formatTime } from "./format.js";

export function renderDeadLetters({ value, error }) {
  renderReadError(getById("dead-letters-error"), "The topic", error);
  renderList(getById("dead-letters"), value ?? [], createDeadLetterRow, value && "None.");
}

function createDeadLetterRow({ timestamp, reason, source, byte_count, preview }) {
  return createElement(
    "div",
    createElement("header", createElement("b", reason), createElement("time.note", formatTime(timestamp))),
    createElement("pre", preview),
    createElement("p.note", `${formatCount(byte_count, "byte")} from ${source}`),
  );
}

// Moves the focus among a list's buttons with the arrow keys.

/** `list` may be laid out in columns. The up arrow in its first row moves the focus to `previousControl`, if given. */
export function enableArrowKeys(list, previousControl) {
  list.addEventListener("keydown", (event) => {
    if (event.altKey || event.metaKey) return; // with an arrow, these are the browser's Back and Forward
    const buttons = [...list.querySelectorAll("button")];
    const columnCount = buttons.filter((button) => button.offsetTop === buttons[0].offsetTop).length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
    if (!step) return;
    event.preventDefault();
    const index = buttons.indexOf(event.target) + step;
    (index < 0 ? previousControl : buttons[index])?.focus();
  });
}

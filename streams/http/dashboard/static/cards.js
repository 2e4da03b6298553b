// Renders an item, as a recommendation card or as a chip in a list of interactions.

import { createElement, setCssVariable } from "./dom.js";
import { formatPercent, formatPrice } from "./format.js";
import { createSendButton } from "./send_buttons.js";

const MAX_EXPLANATION_ROWS = 2;
const INITIAL_HUE = 275;
const GOLDEN_ANGLE = 137.5; // keeps consecutive hues far apart
const huesByCategory = new Map();

/** Give `node` the hue of the category of `item`, so that a change of category is easy to see. */
function setCategoryHue(node, item) {
  const category = item.categories?.at(-1) ?? "";
  if (!huesByCategory.has(category)) huesByCategory.set(category, INITIAL_HUE + huesByCategory.size * GOLDEN_ANGLE);
  return setCssVariable(node, "hue", huesByCategory.get(category));
}

export const formatAttributes = (item) => [item.categories?.at(-1), item.brand].filter(Boolean).join(" · ");

export function createInteractionChip(interaction) {
  const eventType = interaction.event_type !== "view" && createElement("span.note", interaction.event_type);
  const chip = createElement("span.chip", createElement("bdi", interaction.title), eventType);
  chip.title = interaction.item_id;
  return setCategoryHue(chip, interaction);
}

export function createRecommendationCard({ item, explanations, placeholder }, index, onClick) {
  const rows = explanations.slice(0, MAX_EXPLANATION_ROWS).map(createExplanationRow);
  const price = "price" in item && createElement("span.price", formatPrice(item.price));
  const card = createSendButton(
    "button.card",
    onClick,
    createElement("span.heading", createElement("span.rank", index + 1), createElement("b.title", item.title)),
    createElement("span.attributes", createElement("span", formatAttributes(item)), price),
    createElement("span.explanations", ...(rows.length ? rows : [createElement("span.note", placeholder)])),
  );
  const contributions = explanations.map(({ title, weight }) => `${formatPercent(weight)} because of ${title}`);
  card.title = [item.title, `Id: ${item.item_id}`, ...contributions].join("\n");
  return setCategoryHue(card, item);
}

function createExplanationRow(explanation) {
  const percent = explanation.weight * 100;
  const label = createElement("span", `${Math.round(percent)}%`);
  const row = createElement("span.explanation", createElement("bdi", explanation.title), label);
  return setCategoryHue(setCssVariable(row, "weight", `${percent}%`), explanation);
}

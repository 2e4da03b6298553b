"""Finds items by the words of their title or id."""

import asyncio
import unicodedata
from collections.abc import Callable
from itertools import batched, chain

from nextpick.serving.pipeline import RecommendationPipeline

MAX_TERMS = 8
BATCH_SIZE = 500  # items; a search yields to the event loop after each batch

# Letters that Unicode does not decompose into a base letter and an accent.
_BASE_LETTERS = str.maketrans(
    {"æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "\N{LATIN SMALL LETTER DOTLESS I}": "i"}
)


def fold_text(text: str) -> str:
    """Return `text` in lower case and without accents."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", text).casefold().translate(_BASE_LETTERS)
    return "".join(character for character in decomposed if not unicodedata.combining(character))


async def find_matching_items(
    pipeline: RecommendationPipeline, query: str, max_count: int, is_aborted: Callable[[], bool]
) -> list[str]:
    """Return the ids of up to `max_count` items whose title or id contains every term of `query`.

    They include the release's items that have no metadata.
    """
    terms, catalogue = fold_text(query).split()[:MAX_TERMS], pipeline.catalogue
    described_ids = map(catalogue.item_ids.__getitem__, catalogue.get_described_rows())
    candidate_ids = chain(described_ids, pipeline.release.item_ids.ids if pipeline.release else ())
    matching_ids: dict[str, None] = {}
    for batch in batched(filter(None, candidate_ids), BATCH_SIZE, strict=False):
        for item_id in batch:
            text = fold_text(f"{catalogue.get_title(item_id)} {item_id}")
            if all(term in text for term in terms):
                matching_ids[item_id] = None
        await asyncio.sleep(0)
        if len(matching_ids) >= max_count or is_aborted():
            break
    return list(matching_ids)[:max_count]

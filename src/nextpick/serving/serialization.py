"""The last stage: a ranked batch as item ids and rounded scores, in Python lists or directly as JSON."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numba import float64, int64, uint8
from numpy.typing import NDArray

from nextpick.records.events import Recommendation
from nextpick.serving.batches import ItemIdTable, RankedBatch
from nextpick.utils.arrays import Ints
from nextpick.utils.jit import compile_eagerly, readonly_array

SCORE_DECIMALS = 4
SCORE_SCALE = 10**SCORE_DECIMALS
MAX_SCALED_SCORE = 1e15  # so that a score fits in MAX_SCORE_BYTES
MAX_SCORE_BYTES = 19

# Encoded JSON has no control characters, so no id can contain these.
_ITEMS_MARKER, _SCORES_MARKER = 1, 2
ITEMS_PLACEHOLDER: Any = msgspec.Raw(bytes([_ITEMS_MARKER]))
SCORES_PLACEHOLDER: Any = msgspec.Raw(bytes([_SCORES_MARKER]))

Bytes = NDArray[np.uint8]
_OPEN, _CLOSE, _COMMA, _MINUS, _POINT, _ZERO, _NEWLINE = b"[],-.0\n"
_FRACTION_DIGITS = np.array([list(b"%0*d" % (SCORE_DECIMALS, value)) for value in range(SCORE_SCALE)], np.uint8)
_TEXT = readonly_array(uint8, 1)
_ID_TABLE_TYPES = _TEXT, readonly_array(int64, 1)
_NO_EXTRA_IDS = ItemIdTable(())
_encode_lines = msgspec.json.Encoder().encode_lines


class SerializedLists(NamedTuple):
    """For each row, the `items` and `scores` fields of a recommendation record."""

    items: list[Any]
    scores: list[Any]


def serialize_lists(ranked: RankedBatch) -> SerializedLists:
    item_indices = ranked.item_indices
    item_ids = ranked.item_ids.ids.take(item_indices.clip(0))
    if ranked.extra_item_ids:
        item_ids[item_indices < 0] = np.array(ranked.extra_item_ids, object)[-item_indices[item_indices < 0] - 1]
    # Fallback scores are fractions of all traffic, which rounding would reduce to 0.
    scores = np.where(ranked.is_fallback[:, None], ranked.scores, ranked.scores.round(SCORE_DECIMALS))
    lists = SerializedLists(item_ids.tolist(), scores.tolist())
    for row in np.flatnonzero(item_indices[:, -1] == 0).tolist():
        length = np.count_nonzero(item_indices[row])
        del lists.items[row][length:], lists.scores[row][length:]
    return lists


def serialize_records(records: Sequence[Recommendation], ranked: RankedBatch) -> list[bytes]:
    """Return each of `records` as JSON, with its row of `ranked` for ITEMS_PLACEHOLDER and SCORES_PLACEHOLDER.

    This is faster than encoding `serialize_lists`, which creates an object for each id and score.
    """
    for row in ranked.is_fallback.nonzero()[0].tolist():  # these scores are not rounded
        records[row].scores = ranked.scores[row, : np.count_nonzero(ranked.item_indices[row])].tolist()
    extra_ids = ItemIdTable(ranked.extra_item_ids) if ranked.extra_item_ids else _NO_EXTRA_IDS
    id_tables = ranked.item_ids.json_lines, ranked.item_ids.json_offsets, extra_ids.json_lines, extra_ids.json_offsets
    templates = np.frombuffer(_encode_lines(records), np.uint8)
    buffer, offsets = _fill_templates(templates, *id_tables, ranked.item_indices, ranked.scores)
    text = buffer.tobytes()
    return [text[start:end] for start, end in pairwise(offsets.tolist())]


@compile_eagerly((uint8[::1], int64, int64))
def _write_score(text: Bytes, offset: int, scaled_score: int) -> int:
    """Write `scaled_score / SCORE_SCALE` to `text` at `offset`, and return the offset after it."""
    text[offset] = _MINUS
    offset += scaled_score < 0
    magnitude, end = np.uint64(abs(scaled_score)), offset + 2 + SCORE_DECIMALS
    fraction, integer = magnitude % np.uint64(SCORE_SCALE), magnitude // np.uint64(SCORE_SCALE)
    leading_digits = integer
    while leading_digits >= 10:
        leading_digits, end = leading_digits // np.uint64(10), end + 1
    for index in range(SCORE_DECIMALS):
        text[np.uint64(end - SCORE_DECIMALS + index)] = _FRACTION_DIGITS[fraction, index]
    text[end - 1 - SCORE_DECIMALS] = _POINT
    for index in range(end - 2 - SCORE_DECIMALS, offset - 1, -1):
        text[np.uint64(index)], integer = _ZERO + integer % np.uint64(10), integer // np.uint64(10)
    return end


@compile_eagerly((_TEXT, *_ID_TABLE_TYPES, *_ID_TABLE_TYPES, readonly_array(int64), readonly_array(float64)))
def _fill_templates(
    templates: Bytes,
    lines: Bytes,
    starts: Ints,
    extra_lines: Bytes,
    extra_starts: Ints,
    items: Ints,
    scores: NDArray[np.float64],
) -> tuple[Bytes, Ints]:
    """Replace the placeholders in each line of `templates`. Return the records, and the offsets between them."""
    size = len(templates) + 4 * len(items) + MAX_SCORE_BYTES * items.size
    for item in items.ravel():
        size += starts[item + 1] - starts[item] if item >= 0 else extra_starts[1 - item] - extra_starts[-item]
    text, offsets = np.empty(size, np.uint8), np.zeros(len(items) + 1, np.int64)
    row = offset = 0
    for byte in templates:
        if byte > _NEWLINE:
            text[np.uint64(offset)] = byte
            offset += 1
        elif byte == _NEWLINE:
            row += 1
            offsets[row] = offset
        else:
            text[offset] = _OPEN
            offset = first_offset = offset + 1
            for rank in range(items.shape[1]):
                item = items[row, rank]
                if item == 0:
                    break
                if byte == _SCORES_MARKER:
                    scaled = np.rint(scores[row, rank] * SCORE_SCALE)
                    offset = _write_score(text, offset, int(max(-MAX_SCALED_SCORE, min(scaled, MAX_SCALED_SCORE))))
                elif item > 0:
                    for source in range(starts[item], starts[item + 1] - 1):
                        text[np.uint64(offset)] = lines[np.uint64(source)]
                        offset += 1
                else:
                    for source in range(extra_starts[-item], extra_starts[1 - item] - 1):
                        text[np.uint64(offset)] = extra_lines[np.uint64(source)]
                        offset += 1
                text[offset] = _COMMA
                offset += 1
            offset -= offset > first_offset
            text[offset] = _CLOSE
            offset += 1
    return text[:offset], offsets

"""Reads a file of user ids: any table with a `user_id` column, or a plain list with one id on each line."""

import re
from dataclasses import replace
from itertools import batched

import polars as pl

from nextpick.data.event_files import EventFile
from nextpick.data.metadata_files import read_metadata
from nextpick.data.tables import CHUNK_RECORDS

_ID_HEADER = re.compile(r"(user|customer|client|member|visitor)[ _-]?(id)?s?|ids?", re.IGNORECASE)


def read_user_ids(file: EventFile) -> pl.Series:
    """Return the distinct ids of `file`, in its order."""
    if not file.columns and "user_id" not in file.mapping:
        with file.open_table(["user_id"]) as table:
            if len(names := table.column_names) == 1:
                has_header = not table.separator or _ID_HEADER.fullmatch(names[0])
                file = (
                    replace(file, mapping={"user_id": names[0]}) if has_header else replace(file, columns=["user_id"])
                )
    chunks = batched((user["user_id"] for user in read_metadata(file, "user")), CHUNK_RECORDS, strict=False)
    series = [pl.Series("user_id", [], pl.String), *(pl.Series("user_id", chunk, pl.String) for chunk in chunks)]
    return pl.concat(series).unique(maintain_order=True)

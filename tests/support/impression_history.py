"""Builds and reads impression histories."""

import polars as pl

from nextpick.storage.impressions import IMPRESSION_FRAME_SCHEMA, ImpressionHistory, scan_impressions
from tests.support.synthetic_events import START_TIME


def commit_impressions(store, rows):
    """Commit one part. Each row needs a `recommendation_id`, and arrives at its `timestamp`."""
    rows = [{"placement": "home", "items": ["a", "b"], "timestamp": START_TIME} | row for row in rows]
    frame = pl.DataFrame(rows, IMPRESSION_FRAME_SCHEMA).with_columns(
        arrived="timestamp", partition=pl.lit("topic@0:0"), offset=pl.int_range(pl.len())
    )
    (history := ImpressionHistory(store)).refresh()
    assert history.commit_events(frame)


def read_impression_ids(store, since=None):
    return sorted(scan_impressions(store, since).collect()["recommendation_id"])

"""Builds reports from rows of impressions and events, whose `time` is in seconds after START_TIME."""

import json

from nextpick.config.settings import Settings
from nextpick.reporting.builder import build_report
from nextpick.storage.object_store import ObjectStore
from tests.support.event_history import commit_rows, open_history
from tests.support.impression_history import commit_impressions
from tests.support.synthetic_events import START_TIME

EVEN_SPLIT = {"control": 50, "treatment": 50}


def make_impression(recommendation_id, time=0, placement="home", session_id="s", **fields):
    row = {"recommendation_id": recommendation_id, "placement": placement, "session_id": session_id}
    return row | {"timestamp": START_TIME + time} | fields


def make_exposure(variant, time=0, split=EVEN_SPLIT, applied_time=0, session_id="s", user_id=None, **fields):
    """Return an impression of the experiment `test`, which is assigned on `user_id` if there is one."""
    exposure = {
        "experiment": "test",
        "variant": variant,
        "unit": "user" if user_id else "session",
        "split": json.dumps(split),
        "definition_id": "/".join(map(str, split.values())),
        "applied_time": START_TIME + applied_time,
    }
    recommendation_id = f"{session_id} {user_id} {time}"
    return make_impression(recommendation_id, time, session_id=session_id, user_id=user_id) | exposure | fields


def make_event(event_type, time, item_id="a", session_id="s", **fields):
    row = {"event_type": event_type, "item_id": item_id, "session_id": session_id}
    return row | {"timestamp": START_TIME + time} | fields


def build_shop_report(directory, impressions, *event_batches, since=None, group_ids=None, **settings):
    """Store `impressions`, and each of `event_batches` as one part, in the store `directory`."""
    store = ObjectStore(str(directory))
    commit_impressions(store, impressions)
    for events in event_batches:
        assert commit_rows(open_history(store), events)
    return build_report(store, Settings(**settings), since and START_TIME + since, group_ids)

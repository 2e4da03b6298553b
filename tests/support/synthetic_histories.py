"""Interaction matrices for the history models, in which users and items fall into known groups."""

from dataclasses import replace
from functools import cache

import numpy as np

from nextpick.data.interactions import Interactions

GROUP_COUNT, ITEM_COUNT, USER_COUNT, ANONYMOUS_COUNT = 4, 80, 240, 12
GROUP_TOPICS = "garden", "kitchen", "music", "travel"


def get_group(index):
    """Return the group of an item index or a user index."""
    return index % GROUP_COUNT


def get_group_items(group):
    return np.flatnonzero(get_group(np.arange(1, ITEM_COUNT + 1)) == group) + 1


def build_interactions(histories, ratings=None):
    """Return one anonymous user for each array of item indices in `histories`, with no side features."""
    items = np.concatenate(histories)
    no_features = np.zeros((1, 1), np.int64)
    return Interactions(
        np.arange(1, len(histories) + 1).repeat(list(map(len, histories))),
        items,
        np.ones(len(items), np.float32) if ratings is None else np.concatenate(ratings, dtype=np.float32),
        np.concatenate([np.linspace(0, 1, len(history), dtype=np.float32) for history in histories]),
        shape=(len(histories) + 1, ITEM_COUNT + 1),
        has_ratings=ratings is not None,
        item_metadata=[{}] * (ITEM_COUNT + 1),
        attributes=no_features,
        attribute_count=1,
        friends=no_features,
    )


@cache
def generate_group_ratings():
    """Users rate their group's items 4 or 5, and others 1 or 2. Text, attributes and friends also follow the group."""
    rng = np.random.default_rng(0)
    histories, ratings = [], []
    for user in range(1, USER_COUNT + ANONYMOUS_COUNT + 1):
        group_items = get_group_items(get_group(user))
        other_items = np.setdiff1d(np.arange(1, ITEM_COUNT + 1), group_items)
        liked, disliked = (rng.choice(each, rng.integers(6, 13), replace=False) for each in (group_items, other_items))
        histories.append(history := rng.permutation(np.concatenate([liked, disliked])))
        ratings.append(np.where(np.isin(history, group_items), 4, 1) + rng.integers(2, size=len(history)))
    users = np.arange(USER_COUNT + 1)[:, None]
    attributes = np.hstack([1 + get_group(users), 1 + GROUP_COUNT + rng.integers(2, size=users.shape)])
    friends = (users - 1 + GROUP_COUNT * np.arange(1, 4)) % USER_COUNT + 1
    return replace(
        build_interactions(histories, ratings),
        item_metadata=[{}, *(_generate_item_metadata(item, rng) for item in range(1, ITEM_COUNT + 1))],
        attributes=attributes * (users > 0),
        attribute_count=GROUP_COUNT + 3,
        friends=friends * (users > 0),
    )


def _generate_item_metadata(item, rng):
    topic = GROUP_TOPICS[get_group(item)]
    words = [stem + rng.choice(list("abcdefgh")) for stem in [topic] * 8 + ["common"] * 4]
    text = " ".join(rng.permutation(words))
    return {"item_id": str(item), "title": f"{topic} {item}", "text": text, "categories": [topic]}

"""A log of ratings with a known pattern."""

import numpy as np

from tests.support.synthetic_events import START_TIME, build_event_frame


def generate_rating_events(outliers=()):
    """Return 4,000 ratings, high where user and item have the same parity. `outliers` replace some of them."""
    rng = np.random.default_rng(0)
    rows = [
        {"user_id": f"user-{user}", "item_id": f"item-{item}", "timestamp": START_TIME + 100 * user + step}
        | {"rating": float((4 if (user + item) % 2 == 0 else 1) + rng.integers(2))}
        for user in range(200)
        for step, item in enumerate(rng.choice(40, 20, replace=False))
    ]
    for index, outlier in enumerate(outliers):
        rows[-1 - 7 * index]["rating"] = outlier
    return build_event_frame(rows)

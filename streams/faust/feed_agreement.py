"""Keeps all partitions on workers that serve the same feeds.

An event passes through the owner of its session and the owner of its user. If their feeds differed, a feed would
answer only some events. So the group's leader assigns partitions to the workers with the most common feed set, and
the others stand by. A rolling change of feeds takes effect at once, when about half of the workers have restarted.
"""

import logging
from collections import Counter
from collections.abc import Mapping

from nextpick.config.settings import Settings

log = logging.getLogger(__name__)

# The sorted descriptions of a worker's feeds.
FeedSet = tuple[str, ...]


def get_feed_set(settings: Settings) -> FeedSet:
    """Describe the served feeds by name, and by whether the owner of the user or of the session answers them."""
    feeds = settings.get_served_feeds().items()
    return tuple(sorted(f"{name} (by user)" if feed.based_on == "user" else name for name, feed in feeds))


def select_feed_set(feed_sets: Mapping[str, FeedSet]) -> FeedSet:
    """Return the most common of the members' `feed_sets`. A tie goes to the set with more feeds."""
    member_counts = Counter(feed_sets.values())
    return max(member_counts, key=lambda feed_set: (member_counts[feed_set], len(feed_set), feed_set))


def log_feed_mismatch(local_feed_set: FeedSet, active_feed_set: FeedSet) -> None:
    advice = "Unless a rolling change of feeds is under way, give all workers the same feeds."
    if local_feed_set == active_feed_set:
        log.warning(
            "Workers whose feeds differ from [%s] stand by with no partitions. %s", ", ".join(local_feed_set), advice
        )
    else:
        log.error(
            "This worker stands by with no partitions: its feeds [%s] differ from the group's [%s]. %s",
            ", ".join(local_feed_set),
            ", ".join(active_feed_set),
            advice,
        )

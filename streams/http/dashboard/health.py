"""What each feed is serving, and the warnings at the top of the page."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from nextpick.serving.feed_router import FeedRouter

MAX_NORMAL_LAG = 10_000  # records; the threshold of the alert NextpickLagging


class FeedStatus(msgspec.Struct):
    name: str
    serving_release_id: str | None  # the previous live release, if the live one failed to load
    failed_release_ids: Sequence[str]
    has_online_ranker: bool


@dataclass(frozen=True)
class WorkerHealth:
    routers: Mapping[str, FeedRouter]
    is_ready: Callable[[], bool]
    get_lag: Callable[[], int]
    get_kafka_error: Callable[[], str]  # empty while Kafka responds
    get_failed_releases: Callable[[str], Mapping[str, str]]  # of a feed: release id by role

    def list_feeds(self) -> list[FeedStatus]:
        return [
            FeedStatus(
                name,
                router.get_pipeline().release_id,
                list(self.get_failed_releases(name).values()),
                has_online_ranker=router.ranker_model is not None,
            )
            for name, router in self.routers.items()
        ]

    def iter_warnings(self) -> Iterator[str]:
        if kafka_error := self.get_kafka_error():
            yield f"{kafka_error} Events are not being processed."
        elif not self.is_ready():
            yield "The worker is recovering its sessions. It processes no events until that is done."
        if (lag := self.get_lag()) > MAX_NORMAL_LAG:
            yield f"The lag is {lag:,} records, so recommendations do not reflect the latest events."
        for name, router in self.routers.items():
            release_id = router.get_pipeline().release_id
            serving = f"release {release_id}" if release_id else "trending items"
            for role, failed_id in self.get_failed_releases(name).items():
                yield (
                    f"Feed {name} cannot load its {role} release {failed_id}, and is serving {serving}. "
                    "The worker's log has the cause."
                )

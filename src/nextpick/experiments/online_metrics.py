"""Live accuracy: each interaction is a test case for the recommendations that preceded it."""

from typing import Literal, Self

import msgspec

from nextpick.sessions.session import FeedState

Role = Literal["live", "control", "canary", "shadow"]

MAX_CASES_PER_SESSION = 20  # so that no bot decides a canary


class OnlineMetrics(msgspec.Struct):
    """Sums that add up across workers. `field(name=...)` is the JSON key on the feedback topic.

    A field with no prefix scores the release alone, because the online ranker would mask a bad canary.
    """

    release_id: str | None = msgspec.field(name="release")
    role: Role
    canary_number: int = msgspec.field(default=0, name="trial")
    session_count: int = msgspec.field(default=0, name="sessions")
    case_count: int = msgspec.field(default=0, name="cases")
    hit_count: int = msgspec.field(default=0, name="hits")
    reciprocal_rank_sum: float = msgspec.field(default=0, name="reciprocal_ranks")
    # Sums over sessions of the products of their totals, which give the session-level variance.
    cases_squared: int = 0
    hits_squared: int = 0
    cases_times_hits: int = 0
    # The same cases, scored on the lists that were published. A shadow has none, and neither has an older worker.
    published_case_count: int = 0
    published_hit_count: int = 0
    published_reciprocal_rank_sum: float = 0
    # A sample of the cases, scored on the trending items.
    popularity_case_count: int = 0
    popularity_hit_count: int = 0

    @property
    def key(self) -> tuple[str | None, Role, int]:
        return self.release_id, self.role, self.canary_number

    @property
    def hit_rate(self) -> float:
        return self.hit_count / max(1, self.case_count)

    @property
    def mrr(self) -> float:
        return self.reciprocal_rank_sum / max(1, self.case_count)

    def record_case(self, session: FeedState, rank: int, published_rank: int | None = None) -> bool:
        """Count an interaction with the item at `rank` of the release's own list, or 0 for a miss.

        Return False, and count nothing, if `session` already has MAX_CASES_PER_SESSION.
        """
        case_count, hit_count = session.case_count, session.hit_count
        if case_count >= MAX_CASES_PER_SESSION:
            return False
        self.session_count += not case_count
        self.case_count += 1
        self.cases_squared += 2 * case_count + 1
        self.cases_times_hits += hit_count
        session.case_count += 1
        if rank:
            self.hit_count += 1
            self.reciprocal_rank_sum += 1 / rank
            self.hits_squared += 2 * hit_count + 1
            self.cases_times_hits += case_count + 1
            session.hit_count += 1
        if published_rank is not None:
            self.published_case_count += 1
            if published_rank:
                self.published_hit_count += 1
                self.published_reciprocal_rank_sum += 1 / published_rank
        return True

    def add_metrics(self, other: Self) -> None:
        for name in _SUM_FIELDS:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def drain_counts(self) -> Self:
        """Return a copy, and reset the sums to 0."""
        drained = msgspec.structs.replace(self)
        for name in _SUM_FIELDS:
            setattr(self, name, 0)
        return drained


_SUM_FIELDS = [name for name in OnlineMetrics.__struct_fields__ if name not in ("release_id", "role", "canary_number")]

"""The query encoder of recurrent models. Hidden states are a cache, which a session's interactions can rebuild."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from math import isnan, nan

from msgspec.structs import replace

from nextpick.features.vocabulary import VocabularyIndex
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.encoders.base import ComponentQueries, EncoderInputs
from nextpick.serving.encoders.hidden_states import INITIAL_ROW, HiddenStateTable, Step
from nextpick.serving.encoders.negative_items import ItemEmbeddingFeedback
from nextpick.serving.encoders.step_runner import StepRunner
from nextpick.serving.retrieval.fixed_point import ItemEmbeddings
from nextpick.sessions.session import Interaction

# For one session in one batch. In-order events need one rebuild in 20, so only a flood of late events reaches this.
MAX_REBUILDS = 250
EMPTY_INTERACTION = Interaction("", "", nan)


class SequenceEncoder(ItemEmbeddingFeedback):
    """A `QueryEncoder` that steps through a session. With `current_item_only`, it reads just the item in view."""

    def __init__(
        self,
        create_runner: Callable[[], StepRunner],
        index: VocabularyIndex,
        item_embeddings: ItemEmbeddings,
        current_item_only: bool = False,
        release_id: str = "",
    ) -> None:
        """It resumes only from a query's snapshot of the release `release_id`."""
        super().__init__(item_embeddings)
        self._create_runner, self._index = create_runner, index
        self._current_item_only, self._release_id = current_item_only, release_id

    def encode_queries(self, inputs: EncoderInputs) -> ComponentQueries:
        """Either every query has a `cache_row`, or none has."""
        is_incremental = inputs.queries[0].cache_row and inputs.is_in_order
        encode = self._encode_incrementally if is_incremental else self._encode_statelessly
        return encode(inputs.queries)

    @cached_property
    def hidden_states(self) -> HiddenStateTable:
        """The states of the queries that have a `cache_row`."""
        return HiddenStateTable(self._create_runner(), self._index)

    def _encode_incrementally(self, queries: Sequence[RecommendationQuery]) -> ComponentQueries:
        steps: list[Step] = []
        output_steps: list[int] = []
        rebuild_counts: Counter[int] = Counter()
        deferred_rebuilds: defaultdict[int, list[int]] = defaultdict(list)  # query indices by row
        for query in queries:
            row, previous_time = query.cache_row, query.cached_time
            if previous_time is not None and query.viewed and row not in deferred_rebuilds:
                steps.append(
                    Step(INITIAL_ROW if isnan(previous_time) else row, row, previous_time, query.user_id, query.viewed)
                )
            elif previous_time is not None and query.session and row not in deferred_rebuilds:
                steps += _resume_steps(query.session, row, query.user_id, len(query.session))
            elif rebuild_counts[row] < MAX_REBUILDS:
                rebuild_counts[row] += 1
                steps += _chain_steps(query.session, row, query.user_id)
            else:
                deferred_rebuilds[row].append(len(output_steps))
            output_steps.append(len(steps) - 1)
        # The deferred queries of a row share one rebuild, from the session as the last of them has it.
        for row, query_indices in deferred_rebuilds.items():
            last_query = queries[query_indices[-1]]
            steps += _chain_steps(last_query.session, row, last_query.user_id)
            for query_index in query_indices:
                output_steps[query_index] = len(steps) - 1
        return self.hidden_states.run_steps(steps, output_steps if rebuild_counts else None)

    def _encode_statelessly(self, queries: Sequence[RecommendationQuery]) -> ComponentQueries:
        table, steps, output_steps = HiddenStateTable(self._create_runner(), self._index), list[Step](), []
        for row, query in enumerate(queries, 1):
            interactions = query.select_interactions(self._current_item_only)
            if (snapshot := query.snapshot) and snapshot.release_id == self._release_id and not query.omitted_item_id:
                table.write_row(row, snapshot.hidden_state, snapshot.session_items)
                steps += _resume_steps(interactions, row, query.user_id, snapshot.interaction_count)
            else:
                steps += _chain_steps(interactions, row, query.user_id)
            output_steps.append(len(steps) - 1)
        return table.run_steps(steps, output_steps if len(steps) > len(queries) else None)


def _chain_steps(
    interactions: Sequence[Interaction], row: int, user_id: str | None, previous: Interaction | None = None
) -> list[Step]:
    """Return the steps through `interactions`, from the initial state or from the state after `previous`."""
    source_row, previous_time = (row, previous.timestamp) if previous else (INITIAL_ROW, nan)
    steps = []
    for interaction in interactions or [EMPTY_INTERACTION]:
        steps.append(Step(source_row, row, previous_time, user_id, interaction))
        source_row, previous_time = row, interaction.timestamp
    return steps


def _resume_steps(interactions: Sequence[Interaction], row: int, user_id: str | None, applied_count: int) -> list[Step]:
    """Return the steps from the state in `row`, which reflects the first `applied_count` of `interactions`."""
    previous = interactions[applied_count - 1]
    # An interaction with no item leaves the state unchanged, and still produces the query embedding.
    remaining = interactions[applied_count:] or [replace(previous, item_id="")]
    return _chain_steps(remaining, row, user_id, previous)

"""The vectorised equivalent of `config.event_types`, for frames of events."""

from dataclasses import dataclass

import polars as pl

from nextpick.config.event_types import EventMeaning
from nextpick.config.settings import Settings
from nextpick.data.chunked_frames import AnyFrame, to_chunked_frame
from nextpick.data.vocabulary import select_valid_ratings
from nextpick.features.rating_range import fit_negative_threshold, fit_rating_range


@dataclass(frozen=True)
class EventLabels:
    """Expressions that classify the events of one log, which must have no passive events. None yields a null."""

    is_negative: pl.Expr
    is_feedback: pl.Expr  # whether the event states an opinion, which replaces the user's earlier one on the item
    level: pl.Expr  # from 1 for a positive type, and 0 for a negative type
    negative_below: float | None  # as in `Vocabulary`

    @property
    def is_positive(self) -> pl.Expr:
        return ~self.is_negative

    @property
    def is_negative_pair(self) -> pl.Expr:
        """An aggregation over one user's events on one item, oldest first: whether the last feedback is negative."""
        return pl.when(self.is_feedback).then(self.is_negative).drop_nulls().last().fill_null(False)

    def get_target_filter(self, predicts_ratings: bool) -> pl.Expr:
        """Return which events a model is scored on: the positive ones and, for a rating model, every rating."""
        return self.is_positive | pl.col("rating").is_not_null() if predicts_ratings else self.is_positive


def build_event_labels(events: AnyFrame, settings: Settings, test: pl.DataFrame | None = None) -> EventLabels:
    """Fit the rating scale to `events`. The labels also apply to the event types of `test`."""
    ratings = to_chunked_frame(events).sample_values("rating").to_numpy()
    negative_below = settings.positive_from or fit_negative_threshold(ratings)
    rating = select_valid_ratings(fit_rating_range(ratings))
    meanings = _get_meanings(events, settings) | (_get_meanings(test, settings) if test is not None else {})
    event_type = pl.col("event_type")
    negative_types = [name for name, meaning in meanings.items() if meaning.polarity == "negative"]
    feedback_types = [name for name, meaning in meanings.items() if meaning.is_feedback]
    levels = {name: meaning.level for name, meaning in meanings.items()}
    is_low_rating = (rating < settings.create_event_types(negative_below).min_positive_rating).fill_null(False)
    return EventLabels(
        is_negative=event_type.is_in(negative_types) | is_low_rating,
        is_feedback=event_type.is_in(feedback_types) | rating.is_not_null(),
        level=event_type.replace_strict(levels, default=1, return_dtype=pl.Float64),
        negative_below=negative_below,
    )


def drop_passive_events(events: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Call this before `sessionize`, because a passive event does not extend its session."""
    passive_types = [name for name, meaning in _get_meanings(events, settings).items() if meaning.polarity == "passive"]
    return events.filter(~pl.col("event_type").is_in(passive_types)) if passive_types else events


def _get_meanings(events: AnyFrame, settings: Settings) -> dict[str, EventMeaning]:
    event_types, names = settings.create_event_types(), to_chunked_frame(events).select(pl.col("event_type").unique())
    return {name: event_types.get_meaning(name) for name in names.collect().to_series()}

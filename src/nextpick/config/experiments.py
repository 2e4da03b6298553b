"""The configuration of an experiment: its placement, its unit of assignment and its variants."""

from collections.abc import Collection, Mapping
from math import isclose
from typing import Annotated

import msgspec
from msgspec import Meta

from nextpick.config.feeds import FeedName
from nextpick.records.impressions import MAX_PLACEMENT_LENGTH, Unit

CONTROL_NAME = "control"


class Variant(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    percent: Annotated[float, Meta(ge=0, le=100)]
    feed: str | None = None
    external: bool = False  # The caller shows its own list, or none.


class Experiment(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    placement: Annotated[str, Meta(min_length=1, max_length=MAX_PLACEMENT_LENGTH)]
    variants: dict[FeedName, Variant]
    unit: Unit = "user"

    def get_ordered_variants(self) -> dict[str, Variant]:
        """Return the control and then the others by name, so that reordering those in the file changes nothing."""
        control_name = CONTROL_NAME if CONTROL_NAME in self.variants else next(iter(self.variants))
        return {name: self.variants[name] for name in (control_name, *sorted(self.variants))}


def check_experiments(experiments: Mapping[str, Experiment], feed_names: Collection[str]) -> None:
    """Raise `ValueError` unless `experiments` can run together on the feeds `feed_names`."""
    names_by_placement: dict[str, str] = {}
    for name, experiment in experiments.items():
        if error := _find_error(experiment, feed_names):
            raise ValueError(f"Experiment {name} {error}")
        if (other_name := names_by_placement.setdefault(experiment.placement, name)) != name:
            raise ValueError(
                f"Experiments {other_name} and {name} both have the placement {experiment.placement!r}. "
                "A placement takes one experiment at a time"
            )


def _find_error(experiment: Experiment, feed_names: Collection[str]) -> str | None:
    if len(experiment.variants) < 2:
        return f"needs at least two variants; it has {len(experiment.variants)}"
    for name, variant in experiment.variants.items():
        if variant.external == (variant.feed is not None):
            return f"has the variant {name}, which needs exactly one of `feed` and `external = true`"
        if variant.feed is not None and variant.feed not in feed_names:
            return (
                f"has the variant {name} with the feed {variant.feed!r}, which is not served; the feeds are "
                f"{', '.join(feed_names)}. A new feed needs a [feeds.NAME] table and a restart of the workers"
            )
    if not isclose(total := sum(variant.percent for variant in experiment.variants.values()), 100):
        return f"has variants whose percents sum to {total:g}; expected 100"
    return None

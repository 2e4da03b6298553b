"""The hyperparameters that a search varies, as Optuna distributions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import inspect
from msgspec.structs import fields, replace
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from nextpick.config.feeds import Feed
from nextpick.models.hyperparameters import ModelConfig, Range, check_search_space
from nextpick.training.params import list_default_configs

SIGNIFICANT_DIGITS = 3  # A trial runs with the rounded value, so the printed value is the one that was scored.


class Hyperparameter(NamedTuple):
    model_names: Sequence[str]  # whose params take the value
    field_name: str
    default: Any
    configured: Any  # the feed's value, or else the default
    distribution: BaseDistribution


class FeedSearchSpace:
    """The search spaces of a feed's models, by `MODEL.FIELD`. A field that joint models share occurs once."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._hyperparameters = {
            f"{each.model_names[0]}.{each.field_name}": each
            for model_names in feed.get_components()
            for each in _iter_hyperparameters(feed, model_names)
        }
        self.distributions = {key: each.distribution for key, each in self._hyperparameters.items()}
        self.default_values = {key: each.default for key, each in self._hyperparameters.items()}
        self.configured_values = {key: each.configured for key, each in self._hyperparameters.items()}

    def apply_values(self, values: Mapping[str, Any]) -> Feed:
        """Return the feed with `values` among its params. The params outside the search space are kept."""
        params = {name: dict(model_params) for name, model_params in self._feed.params.items()}
        for key, value in values.items():
            hyperparameter = self._hyperparameters[key]
            is_sampled = value not in (hyperparameter.default, hyperparameter.configured)
            if is_sampled and isinstance(distribution := hyperparameter.distribution, FloatDistribution):
                value = min(max(float(f"{value:.{SIGNIFICANT_DIGITS}g}"), distribution.low), distribution.high)
            for model_name in hyperparameter.model_names:
                params.setdefault(model_name, {})[hyperparameter.field_name] = value
        return replace(self._feed, params=params)


def _iter_hyperparameters(feed: Feed, model_names: Sequence[str]) -> Iterator[Hyperparameter]:
    """Yield the hyperparameters of one component of `feed`."""
    own_configs = {name: list_default_configs(name)[0] for name in model_names}
    for model_name, config in own_configs.items():
        check_search_space(config, model_name)
        for field_name in config.search_space:
            yield _create_hyperparameter(feed, [model_name], config, field_name)
    for config in list_default_configs(model_names[0])[1:]:
        for field_name in config.search_space:
            owners = [name for name in model_names if field_name not in own_configs[name].__struct_fields__]
            # The value must replace every configured one, because two values of a shared field conflict.
            if owners := [name for name in owners if field_name in feed.params.get(name, {})] or owners[:1]:
                yield _create_hyperparameter(feed, owners, config, field_name)


def _create_hyperparameter(
    feed: Feed, model_names: Sequence[str], config: ModelConfig, field_name: str
) -> Hyperparameter:
    """The distribution is widened to the default and the configured value, which are the first trials."""
    space, default = config.search_space[field_name], getattr(config, field_name)
    configured = feed.params.get(model_names[0], {}).get(field_name, default)
    distribution: BaseDistribution
    if isinstance(space, Range):
        low, high = min(space.low, default, configured), max(space.high, default, configured)
        field_type = next(inspect.type_info(field.type) for field in fields(config) if field.name == field_name)
        if isinstance(field_type, inspect.IntType):
            distribution = IntDistribution(int(low), int(high), log=space.log and low > 0)
        else:
            distribution = FloatDistribution(low, high, log=space.log and low > 0)
    else:
        distribution = CategoricalDistribution(list(dict.fromkeys([*space, default, configured])))
    return Hyperparameter(model_names, field_name, default, configured, distribution)

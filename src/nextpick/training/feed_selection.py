"""Resolves the names in `--models` to feeds."""

from collections.abc import Sequence

from msgspec.structs import replace

from nextpick.config.feeds import BUILTIN_FEEDS, DEFAULT_FEED, Feed
from nextpick.config.model_names import get_feed_name, is_plugin_name
from nextpick.config.model_specs import MODEL_SPECS
from nextpick.config.settings import Settings
from nextpick.errors import UsageError

ALL_MODELS = "all"


def resolve_feeds(settings: Settings, names: Sequence[str]) -> dict[str, Feed]:
    """Return each of `names` as a configured or built-in feed, or a single model. `all` adds every built-in model."""
    served = settings.get_served_feeds()
    valid_names = dict.fromkeys([*served, *BUILTIN_FEEDS, *MODEL_SPECS])
    if unknown := [name for name in names if name not in (*valid_names, ALL_MODELS) and not is_plugin_name(name)]:
        raise UsageError(
            f"There is no model or feed {unknown[0]!r}. Name any of: {', '.join(valid_names)}; "
            "or a plug-in, as package.module:Class or as an entry point whose name has a dot."
        )
    expanded = (each for name in names for each in ([*served, *MODEL_SPECS] if name == ALL_MODELS else [name]))
    return {
        name: _get_plugin_feed(settings, name) if is_plugin_name(name) else settings.get_feed(name) for name in expanded
    }


def plan_training(settings: Settings, names: Sequence[str]) -> dict[str, Feed]:
    """Return the feeds to train for `names`, including each configured feed whose models are all named.

    The remaining models form the default feed or, if that is already included, one feed each.
    """
    requested, served = resolve_feeds(settings, names), settings.get_served_feeds()
    models = [name for name in requested if is_plugin_name(name) or is_unserved_model_feed(settings, name)]
    feeds = {name: feed for name, feed in served.items() if name in requested or set(feed.models) <= set(models)}
    feeds |= {name: feed for name, feed in requested.items() if name not in models}
    remaining = tuple(name for name in models if not any(name in feed.models for feed in feeds.values()))
    if remaining and DEFAULT_FEED not in feeds:
        params = served[DEFAULT_FEED].select_params(remaining)
        feed = replace(served[DEFAULT_FEED], models=remaining, combine="weighted", weights=(), params=params)
        return {DEFAULT_FEED: feed} | feeds
    return feeds | {get_feed_name(name): requested[name] for name in remaining}


def is_unserved_model_feed(settings: Settings, name: str, model_names: Sequence[str] = ()) -> bool:
    """Return whether `name` is the feed of a single model that is trained only for comparison, and not configured.

    The feed of a plug-in is recognized only by its `model_names`.
    """
    is_model_feed = name in MODEL_SPECS or name in map(get_feed_name, model_names)
    return is_model_feed and name not in settings.get_served_feeds()


def _get_plugin_feed(settings: Settings, model_name: str) -> Feed:
    """Return the configured feed that is named after the plug-in, as `[feeds.als]` is after `als`, or a default one."""
    name = get_feed_name(model_name)
    is_configured = name in settings.feeds and settings.feeds[name].models == (model_name,)
    return settings.get_feed(name if is_configured else model_name)

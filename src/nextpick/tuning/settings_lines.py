"""The result of a search as lines of nextpick.toml."""

from typing import Any

import tomli_w

from nextpick.config.model_names import get_feed_name, is_plugin_name
from nextpick.config.settings import SETTINGS_PATH, Settings
from nextpick.tuning.search import HyperparameterSearch


def format_settings_lines(search: HyperparameterSearch, settings: Settings) -> str:
    """Return the best params as tables of their own, which are valid after any table that configures the feed."""
    first, best = search.results[0], search.get_best_result()
    feed_name = get_feed_name(search.name) if is_plugin_name(search.name) else search.name
    comment = f"# Trial {best.number}: {search.metric} {best.score:.4f} on validation data"
    lines = [f"{comment}, against {first.score:.4f} with the defaults." if first.number == 1 else f"{comment}."]
    table: dict[str, Any] = {"params": best.feed.params}
    if feed_name in settings.feeds:
        if settings.feeds[feed_name].params:
            lines.append(f"# Remove the params that the feed {feed_name} has in {SETTINGS_PATH}; these replace them.")
    elif is_plugin_name(search.name):
        table = {"models": [search.name]} | table
    return "\n".join([*lines, tomli_w.dumps({"feeds": {feed_name: table}})])

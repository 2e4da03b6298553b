"""The options of commands that read files of events, items, users or links."""

import codecs
from collections.abc import Callable
from dataclasses import fields
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nextpick.cli.options import EXISTING_FILE, Command, parse_comma_list
from nextpick.config.settings import Settings
from nextpick.errors import UsageError

if TYPE_CHECKING:
    from nextpick.data.event_files import EventFile
    from nextpick.data.tables import ReadOptions

type FileOpener = Callable[[Path], EventFile]

SIDE_FEATURE_OPTIONS = "items", "users", "links"
TIME_FORMAT_NAMES = "day-first", "month-first", "year-first", "epoch", "spreadsheet"
_TIME_FORMAT_HELP = f"{', '.join(TIME_FORMAT_NAMES)}, or a strftime pattern.  [default: detected]"


def with_event_file_options(command: Command) -> Command:
    """Pass `open_file`, which applies these options to a path. Place this decorator below `with_settings`."""

    @click.option("--map", "pairs", multiple=True, metavar="FIELD=COLUMN", help="Read a field from another column.")
    @click.option("--columns", metavar="A,B,C", default="", help="Column names of a file with no header.")
    @click.option(
        "--separator", default="", callback=_parse_separator, help="The text between cells.  [default: detected]"
    )
    @click.option("--encoding", default="", callback=_parse_encoding, help="The text encoding.  [default: detected]")
    @click.option("--sheet", metavar="NAME", default="", help="The sheet of a workbook.")
    @click.option("--time-format", metavar="FORMAT", default="", callback=_parse_time_format, help=_TIME_FORMAT_HELP)
    @wraps(command)
    def run_command(settings: Settings, *args: Any, pairs: tuple[str, ...], columns: str, **options: Any) -> Any:
        from nextpick.data.event_files import EventFile
        from nextpick.data.tables import ReadOptions

        if invalid_pairs := [pair for pair in pairs if not all(pair.partition("="))]:
            raise click.BadParameter(f"expected FIELD=COLUMN, got {invalid_pairs[0]!r}", param_hint="--map")
        mapping = dict(pair.split("=", 1) for pair in pairs)
        read_options = ReadOptions(**{field.name: options.pop(field.name) for field in fields(ReadOptions)})
        open_file = partial(
            EventFile,
            mapping=mapping,
            columns=parse_comma_list(columns),
            settings_mapping=settings.mapping,
            optional_fields=_find_side_file_fields(mapping, read_options),
            options=read_options,
        )
        return command(settings, *args, open_file=open_file, **options)

    return run_command


def with_side_feature_options(command: Command) -> Command:
    """Pass `side_features`, from --items, --users and --links. Place this decorator below `with_event_file_options`."""

    @click.option("--items", type=EXISTING_FILE, help="Item metadata: titles, text, categories, coordinates and more.")
    @click.option("--users", type=EXISTING_FILE, help="User metadata: attributes and friends.")
    @click.option("--links", type=EXISTING_FILE, help="Social links: user_id and friend_id.")
    @wraps(command)
    def run_command(*args: Any, open_file: FileOpener, **options: Any) -> Any:
        from nextpick.data.metadata_files import read_side_features

        paths: list[Path | None] = [options.pop(name) for name in SIDE_FEATURE_OPTIONS]
        side_features = read_side_features(*(open_file(path) if path else None for path in paths))
        return command(*args, open_file=open_file, side_features=side_features, **options)

    return run_command


def _parse_separator(context: click.Context, parameter: click.Parameter, text: str) -> str:
    if any(character in text for character in '"\r\n'):
        raise click.BadParameter("a separator cannot contain a quote or a line break")
    return text.replace(r"\t", "\t")


def _parse_encoding(context: click.Context, parameter: click.Parameter, name: str) -> str:
    try:
        "".encode(name or "utf-8")  # This also rejects codecs that are not for text, such as hex.
        return name and codecs.lookup(name).name
    except LookupError:
        raise click.BadParameter(f"expected a text encoding such as utf-8 or shift_jis, got {name!r}") from None


def _parse_time_format(context: click.Context, parameter: click.Parameter, text: str) -> str:
    if text and "%" not in text and text not in TIME_FORMAT_NAMES:
        raise click.BadParameter(f"expected {', '.join(TIME_FORMAT_NAMES)} or a strftime pattern, got {text!r}")
    return text


def _find_side_file_fields(mapping: dict[str, str], read_options: ReadOptions) -> set[str]:
    """Return the fields of `mapping` that a side file has. The event file must have the rest, which catches typos."""
    from nextpick.data.tables import open_table

    options = click.get_current_context().params
    paths = [options[name] for name in SIDE_FEATURE_OPTIONS if mapping and options.get(name)]
    side_fields = set()
    for path in paths:
        with open_table(path, ("item_id", "user_id", *mapping.values()), options=read_options) as table:
            side_fields |= {name for name, source in mapping.items() if table.resolve_paths(source)}
    if paths and not options.get("events") and (name := min(mapping.keys() - side_fields, default=None)):
        raise UsageError(f"--map {name}={mapping[name]} names no column of {' or '.join(map(str, paths))}.")
    return side_fields

"""`nextpick recommend`: writes a list for each user to a file."""

from pathlib import Path

import click

from nextpick.cli.file_options import FileOpener, with_event_file_options
from nextpick.cli.options import EXISTING_FILE, KAFKA_SETTINGS, interrupt_on_signals, require_extras, with_settings
from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.settings import Settings, is_configured
from nextpick.errors import UsageError
from nextpick.utils.progress import show_progress_bar


@click.command()
@click.option("--feed", default=DEFAULT_FEED, show_default=True, help="The feed whose live release is used.")
@click.option("--all-users", is_flag=True, help="Every user in the history or in Kafka.")
@click.option("--users", "users_path", type=EXISTING_FILE, help="A table with a user_id column, or a list of ids.")
@click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="A .parquet, .csv or .jsonl file."
)
@click.option("--market", help="The market whose availability and prices apply.")
@click.option("--no-kafka", is_flag=True, help="Read only the store.")
@with_settings(*KAFKA_SETTINGS, "store", "count", "device")
@with_event_file_options
def recommend(
    settings: Settings,
    open_file: FileOpener,
    feed: str,
    all_users: bool,
    users_path: Path | None,
    output: Path,
    market: str | None,
    no_kafka: bool,
) -> None:
    """Write recommendations for many users to a file, as for an email."""
    if all_users == bool(users_path):
        raise UsageError("Pass exactly one of --all-users and --users FILE.")
    require_extras("serving")
    from nextpick.batch import BatchJob
    from nextpick.data.recommendation_files import open_recommendation_file
    from nextpick.data.user_id_files import read_user_ids

    context = click.get_current_context()
    has_brokers = is_configured(
        "brokers", {"brokers": context.params["brokers"] or context.find_root().params["brokers"]}
    )
    use_kafka = False if no_kafka else has_brokers or None
    interrupt_on_signals()  # so that SIGTERM also removes the temporary files
    with show_progress_bar() as on_progress, open_recommendation_file(output) as append_rows:
        user_ids = read_user_ids(open_file(users_path)) if users_path else None
        job = BatchJob(settings, feed, market, use_kafka)
        summary = job.write_recommendations(user_ids, append_rows, on_progress)
    click.echo(f"Wrote lists for {summary.user_count} users to {output}.")
    if summary.fallback_count:
        click.echo(f"{summary.fallback_count} of them got popular items, because the models know none of their items.")
    if summary.erased_count:
        click.echo(f"Left out {summary.erased_count} erased users.")
    if not (summary.has_read_kafka or no_kafka):
        click.echo(
            "Kafka was not read, so the lists may hold items that have sold out or were just bought. "
            "Set its address with --brokers."
        )

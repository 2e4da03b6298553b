"""The `nextpick` command group and the entry point of the process."""

import os
import sys
import traceback
from typing import NoReturn

import click

from nextpick.cli.broker import broker
from nextpick.cli.check import check
from nextpick.cli.demo import demo
from nextpick.cli.evaluate import evaluate
from nextpick.cli.forget import forget
from nextpick.cli.history import history
from nextpick.cli.import_events import import_events
from nextpick.cli.options import add_setting_flags
from nextpick.cli.recommend import recommend
from nextpick.cli.releases import releases
from nextpick.cli.report import report
from nextpick.cli.send import send
from nextpick.cli.tail import tail
from nextpick.cli.topics import topics
from nextpick.cli.train import train
from nextpick.cli.tune import tune
from nextpick.cli.worker import worker
from nextpick.errors import NextpickError
from nextpick.utils.logging import configure_logging, report_failure

COMMANDS = (
    demo,
    broker,
    worker,
    topics,
    send,
    tail,
    check,
    train,
    evaluate,
    tune,
    import_events,
    history,
    releases,
    recommend,
    forget,
    report,
)


@click.group(commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="nextpick")
@add_setting_flags()
def nextpick(**flags: object) -> None:
    """A streaming recommender: reads events from Kafka and writes recommendations within milliseconds.

    A setting's flag overrides NEXTPICK_<NAME> in the environment, which overrides nextpick.toml.
    """


def main() -> NoReturn:
    configure_logging()
    exit_code = 1
    try:
        nextpick(prog_name="nextpick")
    except SystemExit as error:
        exit_code = error.code if isinstance(error.code, int) else 0
    except NextpickError as error:
        report_failure(str(error))
        exit_code = error.exit_code
    except Exception as error:
        report_failure(_format_error(error))
    sys.stdout.flush()
    # Interpreter shutdown would abort on a thread that is still inside torch or ONNX Runtime.
    os._exit(exit_code)


def _format_error(error: Exception) -> str:
    from aiokafka import errors  # at module level, it would add a quarter to the start-up of a command without Kafka

    match error:
        case (
            errors.TopicAuthorizationFailedError()
            | errors.GroupAuthorizationFailedError()
            | errors.ClusterAuthorizationFailedError()
        ):
            return f"Kafka refused: {error}\nThis user lacks an ACL; docs/guides/security.md lists those that it needs."
        case errors.KafkaError():
            return f"Kafka refused: {error}"
    return "".join(traceback.format_exception(error)).rstrip()

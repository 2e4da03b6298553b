import click
import pytest
from click.testing import CliRunner

from nextpick.cli.options import add_setting_flags, with_settings


@click.group()
@add_setting_flags()
def root_command(**_flags):
    pass


@root_command.command("print")
@with_settings()
def print_state_directory(settings):
    click.echo(repr(settings.state_directory))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["print"], "from-environment"),
        (["print", "--state-directory", ""], ""),
        (["--state-directory", "", "print"], ""),
        (["--state-directory", "from-root", "print"], "from-root"),
        (["--state-directory", "from-root", "print", "--state-directory", ""], ""),
    ],
)
def test_last_flag_overrides_other_sources_even_if_empty(arguments, expected):
    environment = {"NEXTPICK_STATE_DIRECTORY": "from-environment"}
    result = CliRunner().invoke(root_command, arguments, env=environment, catch_exceptions=False)
    assert result.output == f"{expected!r}\n"

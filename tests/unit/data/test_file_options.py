import click
import pytest
from click.testing import CliRunner

from nextpick.cli.file_options import with_event_file_options
from nextpick.cli.options import EXISTING_FILE, with_settings


@click.command()
@click.argument("file", type=EXISTING_FILE)
@with_settings()
@with_event_file_options
def print_events(settings, open_file, file):
    click.echo(open_file(file).read_events()["item_id", "timestamp"].rows())


@pytest.mark.parametrize("pattern", ["", "*.csv"])
def test_flags_apply_to_parts(tmp_path, pattern):
    (tmp_path / "part.csv").write_bytes("user_id~item_id~timestamp\nu~чай~2/1/70\n".encode("cp1251"))
    flags = ["--encoding", "cp1251", "--separator", "~", "--time-format", "day-first"]
    assert CliRunner().invoke(print_events, [str(tmp_path / pattern), *flags]).output == "[('чай', 86400.0)]\n"


@pytest.mark.parametrize(("flag", "value"), [("--encoding", "hex"), ("--separator", '"'), ("--time-format", "dmy")])
def test_invalid_flag_is_usage_error(flag, value):
    result = CliRunner().invoke(print_events, [__file__, flag, value])
    assert result.exit_code == 2 and flag in result.output

import json
import logging

from nextpick.utils.logging import JsonFormatter


def test_traceback_stays_on_one_json_line():
    exc_info = ValueError, ValueError("why"), None
    line = JsonFormatter().format(logging.LogRecord("nextpick", logging.ERROR, "", 0, "in %s", ("\udcff",), exc_info))
    assert "\n" not in line
    assert json.loads(line)["message"] == "in \\udcff\nValueError: why"

"""Child processes that do not outlive their parent."""

import ctypes
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nextpick.errors import NextpickError

NEXTPICK_COMMAND = (sys.executable, "-m", "nextpick")
_PR_SET_PDEATHSIG = 1


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get_child_process_options() -> dict[str, Any]:
    """Return the `subprocess.Popen` options that tie a child's lifetime to this process."""
    # With the child in a new session, Ctrl-C reaches only the parent, which stops its children in order.
    options: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "linux":
        # The kernel then kills the child even if the parent receives SIGKILL.
        prctl = ctypes.CDLL(None).prctl
        options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return options


class ChildProcess:
    """A running `command` whose output goes to `log_path`. Error messages call it by the stem of that path."""

    def __init__(self, command: Sequence[object], log_path: Path, **popen_options: Any) -> None:
        self.log_path = log_path
        arguments, options = list(map(str, command)), get_child_process_options() | popen_options
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)

    def read_output(self) -> str:
        return self.log_path.read_text(errors="replace")

    def check_alive(self) -> None:
        if (exit_code := self.process.poll()) is not None:
            raise self._build_error(f"exited with code {exit_code}")

    def wait_for_output(self, text: str, timeout_seconds: float = 90) -> None:
        deadline = time.monotonic() + timeout_seconds
        while text not in self.read_output():
            self.check_alive()
            if time.monotonic() > deadline:
                raise self._build_error(f"did not print {text!r} in {timeout_seconds:g} s")
            time.sleep(0.02)

    def stop(self, timeout_seconds: float = 20) -> None:
        """Send SIGTERM, and SIGKILL after `timeout_seconds` or if the wait is interrupted."""
        self.process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout_seconds)
        finally:
            self.process.kill()
            self.process.wait()

    def _build_error(self, failure: str) -> NextpickError:
        return NextpickError(f"The {self.log_path.stem} {failure}:\n{self.read_output()[-3000:]}")


@contextmanager
def run_child_process(
    command: Sequence[object], log_path: Path, stop_timeout_seconds: float = 20, **popen_options: Any
) -> Iterator[ChildProcess]:
    child = ChildProcess(command, log_path, **popen_options)
    try:
        yield child
    finally:
        child.stop(stop_timeout_seconds)

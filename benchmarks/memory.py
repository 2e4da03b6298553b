"""The resident memory of a child process."""

import re
from pathlib import Path

import psutil

from nextpick.utils.processes import ChildProcess


def get_resident_bytes(child: ChildProcess) -> int:
    return psutil.Process(child.process.pid).memory_info().rss


def get_peak_megabytes(child: ChildProcess) -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.process.pid}/status").read_text())[1]) // 1000

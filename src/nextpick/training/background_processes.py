"""Child processes of the trainer that must not slow the training of the default feed."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from nextpick.utils.processes import get_child_process_options

LOWEST_PRIORITY = 19
# A throttled process is not suspended throughout, so that its connections to the store stay open.
SUSPENDED_SECONDS, RUNNING_SECONDS = 0.95, 0.05


class Throttle:
    """Suspends processes for most of the time while it is active.

    A priority only divides one core. A process on another core still uses up a container's CPU quota, and shares
    caches and memory bandwidth.
    """

    def __init__(self) -> None:
        self._is_active, self._is_inactive = asyncio.Event(), asyncio.Event()

    @contextmanager
    def activate(self) -> Iterator[None]:
        self._is_inactive.clear()
        self._is_active.set()
        try:
            yield
        finally:
            self._is_active.clear()
            self._is_inactive.set()

    async def control_process(self, process: Process) -> None:
        with suppress(ProcessLookupError):
            while await self._is_active.wait():
                process.send_signal(signal.SIGSTOP)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._is_inactive.wait(), SUSPENDED_SECONDS)
                process.send_signal(signal.SIGCONT)
                await asyncio.sleep(RUNNING_SECONDS)


@asynccontextmanager
async def run_background_module(
    module_name: str, throttle: Throttle | None = None, **pipes: Any
) -> AsyncIterator[Process]:
    """Run `python -m module_name` at the lowest priority, and kill it on leaving the context."""
    # Linux makes each session a scheduler autogroup, and a priority counts only within its group. A new process group
    # keeps Ctrl-C from the child as well as a new session does.
    options: dict[str, Any] = get_child_process_options() | {"start_new_session": False, "process_group": 0}
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", module_name, **pipes, **options)
    control_task = asyncio.create_task(throttle.control_process(process)) if throttle else None
    try:
        # A priority belongs to a thread, so it is set before the child's imports start any.
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, process.pid, LOWEST_PRIORITY)
        yield process
    finally:
        if control_task:
            control_task.cancel()
        with suppress(ProcessLookupError):
            process.kill()

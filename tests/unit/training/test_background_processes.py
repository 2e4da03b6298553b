"""The scheduling of the trainer's child processes."""

import os
from asyncio.subprocess import PIPE

from nextpick.training.background_processes import Throttle, run_background_module
from nextpick.utils.threads import run_in_thread

MODULE_NAME = "json.tool"  # which waits for its input


async def wait_for_state_change(process, option):
    return (await run_in_thread(lambda: os.waitid(os.P_PID, process.pid, option))).si_code


async def test_child_has_the_lowest_priority_in_the_autogroup_of_its_parent():
    async with run_background_module(MODULE_NAME, stdin=PIPE) as child:
        assert (os.getpriority(os.PRIO_PROCESS, child.pid), os.getsid(child.pid)) == (19, os.getsid(0))
    await child.wait()


async def test_child_is_outside_the_process_group_that_receives_ctrl_c():
    async with run_background_module(MODULE_NAME, stdin=PIPE) as child:
        assert os.getpgid(child.pid) == child.pid
    await child.wait()


async def test_throttle_suspends_child_only_while_active():
    async with run_background_module(MODULE_NAME, throttle := Throttle(), stdin=PIPE, stdout=PIPE) as child:
        with throttle.activate():
            assert await wait_for_state_change(child, os.WSTOPPED) == os.CLD_STOPPED
        assert await child.communicate(b"1") == (b"1\n", None)


async def test_child_finishes_while_the_throttle_stays_active(monkeypatch):
    monkeypatch.setattr("nextpick.training.background_processes.SUSPENDED_SECONDS", 0.01)
    async with run_background_module(MODULE_NAME, throttle := Throttle(), stdin=PIPE, stdout=PIPE) as child:
        with throttle.activate():
            assert await child.communicate(b"1") == (b"1\n", None)

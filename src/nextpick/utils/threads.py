"""Runs blocking calls outside the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


async def run_in_thread[T](function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but on a daemon thread, so that training or a hung store cannot block process exit."""
    future: Future[T] = Future()

    def call_function() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    thread = Thread(target=call_function, daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(future)
    finally:
        # A thread's stack stays allocated until it is joined or its `Thread` is collected. The traceback of an
        # exception puts the `Thread` in a reference cycle, and the worker rarely runs the garbage collector.
        if future.done():
            thread.join()

import gc
from contextlib import suppress

import psutil

from nextpick.storage.object_store import ObjectStore, StoreError
from nextpick.utils.threads import run_in_thread


async def test_failed_store_reads_do_not_leak_thread_stacks(tmp_path):
    (tmp_path / "file").touch()
    store = ObjectStore(str(tmp_path / "file"))
    process = psutil.Process()

    async def fail_reads(read_count):
        for _ in range(read_count):
            with suppress(StoreError):
                await run_in_thread(lambda: store.read_file("entry"))

    await fail_reads(10)
    gc.disable()
    try:
        initial_bytes = process.memory_info().vms
        await fail_reads(200)
        growth_bytes = process.memory_info().vms - initial_bytes
    finally:
        gc.enable()
    assert growth_bytes < 256 << 20  # 200 stacks of 8 MiB are 1,600 MiB.

"""Which parts the daemon has a loader read, for the digests that check a mere attacher."""

import asyncio
import os

from load_results import load_result
from weighthost._common import linux
from weighthost._protocol.manifest import Part
from weighthostd.config.parse import Flags, read_settings
from weighthostd.core import jobs
from weighthostd.core.history import Version
from weighthostd.core.replicas import Replica, Source
from weighthostd.lifecycle.daemon import Daemon
from weighthostd.state.notify import Notifier


async def record_two_fine_tunes(directory):
    daemon = Daemon(directory, Notifier(), read_settings(Flags(attach_group=("64001",))))
    read, stuck = [], asyncio.Event()

    async def take(job, fds, what):
        if isinstance(job, jobs.DigestContent):
            stuck.set()
            await asyncio.Future()
        read.extend(part.id for part in job.parts)
        return jobs.Done(tuple(part.id.upper() for part in job.parts))

    async def host(name):
        parts = Part(b"base", "memfd", 1), Part(name.encode(), "memfd", 1)
        loaded = load_result(parts)
        replica = Replica(name.encode(), name, 1, Source(b"", name), loaded)
        empty = linux.memfd_create("empty")
        daemon.take(replica, parts, None, [empty, empty])
        os.close(empty)
        daemon.catalog.add([replica], Version(source=name))
        assert await daemon.until(lambda: replica.digests, name, 10)
        return replica

    daemon.digests.take = take
    watching = asyncio.create_task(daemon.digests.watch())
    daemon.digests.begin(await host("one"))
    await stuck.wait()
    assert (await host("two")).digests == (b"BASE", b"TWO")
    assert read == [b"base", b"one", b"two"]
    watching.cancel()
    await daemon.close()
    daemon.catalog.withdraw(daemon.catalog.of("one"))
    daemon.catalog.withdraw(daemon.catalog.of("two"))


def test_a_shared_part_is_read_once_and_waits_for_no_content_digest(tmp_path):
    asyncio.run(record_two_fine_tunes(tmp_path))

"""Do the jobs that arrive on standard input, which is a socket to the daemon.

After a load or an exchange that succeeds, the loader frees what the job held and waits for another.
After any other job, and after a failure, it exits. The only argument is the daemon's release.
"""

import contextlib
import ctypes
import functools
import gc
import os
import signal
import sys
import tempfile
import threading
import traceback

from weighthost._common import heap
from weighthost._protocol.messages import Failure
from weighthost._segments import cuda, mps
from weighthost._transport.channel import Channel, close_all
from weighthost._version import __version__
from weighthost.errors import SourceError, WeightHostError
from weighthostd.common import job_channel
from weighthostd.core import jobs
from weighthostd.loader import placement
from weighthostd.loader.daemon_channel import DaemonChannel

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_libc = ctypes.CDLL(None)


def load(daemon: DaemonChannel, job: jobs.Job, files: list[int]) -> None:
    from weighthostd.loader import fill, formats, streams

    request = job.request
    contents = formats.read(request, files, daemon.report)
    if contents.obstacle:
        raise SourceError(f"cannot load {request.source.path}: {contents.obstacle}")
    if request.transient and not (contents.codes or request.source.files):
        raise SourceError(
            f"{request.source.path} is a checkpoint, not a .pt2; load it with `weightctl load`, "
            "and attach it by its name"
        )
    kinds = placement.choose(job, contents, daemon.allocate)
    fill.fill(daemon, job, contents, kinds)
    streams.confirm(request, files)
    for kind in kinds:
        kind.close()
    close_all(files)
    daemon.send(jobs.Done())


def fetch(daemon: DaemonChannel, job: jobs.Fetch) -> None:
    from weighthost._source.request import load_request

    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # They would go to the daemon's log.
    options = dict(vars(job.preload))
    source, device = options.pop("source"), options.pop("devices")
    with load_request(source, job.name, device, **options) as (request, files):
        daemon.send(jobs.Done(request=request), files)
        if request.is_streamed:
            daemon.receive()  # It answers the other loader until the daemon stops it.


def start_driver() -> None:
    with contextlib.suppress(WeightHostError):  # The first call that needs the driver says why.
        cuda.gpus()


def work(daemon: DaemonChannel, job: jobs.Message, fds: list[int]) -> bool:
    """Returns whether the loader is fit for another job."""
    match job:
        case jobs.Job():
            if set(job.request.devices or [job.default]) != {"cpu"}:
                # That takes as long as importing the parsers and reading the source, and no memory.
                threading.Thread(target=start_driver, daemon=True).start()
            load(daemon, job, fds)
            return may_stay()
        case jobs.Exchange():
            from weighthostd.loader.moves import exchange

            exchange(daemon, job, fds)
            return True
        case jobs.Fetch():
            fetch(daemon, job)
        case jobs.Save():
            from weighthostd.loader.saved import save

            save(daemon, job, fds)
        case jobs.Restore():
            from weighthostd.loader.saved import restore

            restore(daemon, job)
        case _:
            from weighthostd.loader.digests import JOBS

            JOBS[type(job)](daemon, job, fds)
    return False


def work_or_report(daemon: DaemonChannel, job: jobs.Message, fds: list[int]) -> bool:
    try:
        return work(daemon, job, fds)
    except WeightHostError as error:
        daemon.send(Failure.of(error))
    except (BrokenPipeError, EOFError):
        raise
    except Exception as error:
        if not isinstance(error, OSError | MemoryError):
            traceback.print_exc()
        what = job.request.source.path if isinstance(job, jobs.Job) else "the weights"
        daemon.send(Failure.of(WeightHostError(f"cannot load {what}: {error!r}")))
    return False


def may_stay() -> bool:
    """Whether the last job left nothing behind that only an exit frees."""
    # The readers that need torch cache tensors by file descriptor, and the numbers recur.
    if "torch" in sys.modules:
        return False
    # A compressed archive is unpacked into a temporary file.
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            directory = os.path.dirname(os.readlink(f"/proc/self/fd/{fd}"))
            unlinked = int(fd) > 2 and os.fstat(int(fd)).st_nlink == 0
            if unlinked and directory == os.path.realpath(tempfile.gettempdir()):
                return False
    return True


@functools.cache
def _context_bytes(gpu: cuda.Gpu) -> int:
    from weighthost._segments import nvml

    return nvml.used_bytes(gpu.uuid, os.getpid()) or jobs.ASSUMED_CONTEXT_BYTES


def next_job(daemon: DaemonChannel) -> tuple[jobs.Message, list[int]]:
    gpus = placement.started
    daemon.send(jobs.Idle(tuple(gpu.uuid for gpu in gpus), tuple(map(_context_bytes, gpus))))
    gc.collect()
    heap.trim()
    _libc.prctl(_PR_SET_NAME, b"idle-loader")  # What `ps` shows.
    while True:
        message, fds = daemon.receive()
        if not isinstance(message, jobs.Ping):
            return message, fds
        _libc.prctl(_PR_SET_NAME, b"loader")
        daemon.send(message)


def refuse(channel: Channel[jobs.Message]) -> None:
    """Fail the job of a daemon that has been running since before this release was installed.

    Every release can read a Failure. Its code must not be one that blames the source, or the daemon
    would give up a model that it could read again after its restart.
    """
    error = WeightHostError(
        f"weighthost {__version__} has been installed, but the daemon still runs another release; "
        "restart weighthostd (under systemd: `systemctl restart weighthost`)"
    )
    channel.send(Failure.of(error))
    # The daemon reads nothing until it has sent the whole job.
    while channel.socket.recv(1 << 16):
        pass


def main() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # With many tensors, scanning them would outgrow the work. The collector runs between jobs.
    gc.disable()
    # Each further queue makes a context slower to start and end, and copies no faster.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    mps.avoid()
    with job_channel.to_daemon() as channel:
        if sys.argv[1:] != [__version__]:
            refuse(channel)
            return
        daemon = DaemonChannel(channel)
        received = daemon.receive()
        while work_or_report(daemon, *received):
            received = next_job(daemon)


if __name__ == "__main__":
    # With the daemon gone, there is nobody to tell.
    with contextlib.suppress(EOFError, ConnectionError):
        main()

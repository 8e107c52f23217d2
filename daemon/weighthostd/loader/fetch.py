"""The job that opens, or downloads, a configured model's files."""

import os

from weighthost._source.request import load_request
from weighthostd.core import jobs
from weighthostd.loader.daemon_channel import DaemonChannel


def fetch(daemon: DaemonChannel, job: jobs.Fetch) -> None:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # They would go to the daemon's log.
    options = dict(vars(job.preload))
    source, device = options.pop("source"), options.pop("devices")
    with load_request(source, job.name, device, **options) as (request, files):
        daemon.send(request, files)
        if request.is_streamed:
            daemon.receive()  # It answers the other loader until the daemon stops it.

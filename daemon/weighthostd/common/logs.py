"""The log's two formats, and keeping a flood of refusals out of it."""

import datetime
import json
import logging
import os
import time

_REFUSALS_PER_SECOND = 20


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def set_up(log_format: str) -> None:
    # The journal adds the time itself.
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    text = logging.Formatter(f"{stamp}%(levelname)s %(message)s")
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else text)
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    # A log on a full disk is no reason to print tracebacks to the same place.
    logging.raiseExceptions = False


class Refusals:
    def __init__(self) -> None:
        self._second = self._count = 0

    def log(self, who: str, why: object) -> None:
        log = logging.getLogger(__name__)
        if (second := int(time.monotonic())) != self._second:
            if self._count > _REFUSALS_PER_SECOND:
                log.warning("refused %d more in that second", self._count - _REFUSALS_PER_SECOND)
            self._second, self._count = second, 0
        self._count += 1
        if self._count <= _REFUSALS_PER_SECOND:
            log.warning("refused %s: %s", who, why)

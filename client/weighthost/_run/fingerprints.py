"""Comparing values of two checkpoints, apart from what only tells how far the training has come."""

from __future__ import annotations

import argparse
import contextlib
import io
import numbers
import pickle
import re
import secrets
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from weighthost._eager.tensors import is_dense
from weighthost._run import joining
from weighthost._run.joining import Checksum

_MOMENTS = {"date", "resume", "time", "timestamp"}
# A key tells of progress only if all its words do: `best_val_score`, but not `score_threshold`.
_PROGRESS = _MOMENTS | {
    *("acc", "accuracy", "auc", "bleu", "dice", "error", "fid", "fitness", "iou", "map", "miou"),
    *("loss", "losses", "metric", "metrics", "ppl", "prec", "psnr", "reward", "score", "wer"),
    *("batch", "episode", "epoch", "history", "iter", "iteration", "seen", "step", "tokens"),
    *("amp", "callbacks", "loops", "lr", "opt", "optim", "optimizer", "optimizers", "rng"),
    *("scheduler", "schedulers", "best", "cur", "current", "eval", "global", "last", "num"),
    *("start", "test", "top", "train", "val", "valid"),
}
_FILLERS = {"dict", "state", "states"}

# A larger dict is data, such as a vocabulary, and not settings.
_MOST_SETTINGS = 1000
_DEPTH = 3


def is_progress(key: str) -> bool:
    words = _words(key)
    return bool(words) and words <= _PROGRESS


def mentions_progress(key: str) -> bool:
    return not _PROGRESS.isdisjoint(_words(key))


def _words(key: str) -> set[str]:
    """Without single letters, as in `optimizer_G`. F1 is a score."""
    return set(re.findall(r"[a-z]{2,}", key.lower().replace("f1", "score"))) - _FILLERS


def _without_progress(value: object, depth: int = _DEPTH) -> object:
    """Within an entry, only numbers and moments can be progress. A scheduler's settings stay."""

    def counts(key: str, each: Any) -> bool:
        is_number = isinstance(each, numbers.Number) or (is_dense(each) and not each.dim())
        return not (is_progress(key) and (is_number or _words(key) <= _MOMENTS))

    if isinstance(value, argparse.Namespace | SimpleNamespace):
        value = vars(value)
    if not (depth and isinstance(value, Mapping) and len(value) <= _MOST_SETTINGS):
        return value
    if "_growth_tracker" in value:  # torch's GradScaler, whose usual name any scaler could have.
        return None
    return {k: _without_progress(v, depth - 1) for k, v in value.items() if counts(str(k), v)}


class Fingerprint(NamedTuple):
    digest: int
    has_tensors: bool


class _Pickler(pickle.Pickler):
    has_tensors = False
    sums: Mapping[int, Checksum]

    def reducer_override(self, value: Any) -> Any:
        if not is_dense(value):
            return NotImplemented
        self.has_tensors = True
        return str, (str(self.sums.get(id(value)) or joining.checksum(value)),)


def fingerprint(value: object, sums: Mapping[int, Checksum] | None = None) -> Fingerprint:
    """Equal for equal values. One that cannot be pickled again is equal to no other.

    `sums` are the checksums that are known already, by the ids of their tensors.
    """
    # Only the fast way ignores which equal strings are one object, but it fails on cycles.
    for is_fast in (True, False):
        pickler = _Pickler(pickled := io.BytesIO())
        pickler.fast, pickler.sums = is_fast, sums or {}
        with contextlib.suppress(Exception):
            pickler.dump(_without_progress(value))
            return Fingerprint(hash(pickled.getvalue()), pickler.has_tensors)
    return Fingerprint(secrets.randbits(64), pickler.has_tensors)

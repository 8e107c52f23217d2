"""Giving memory back when its last user has gone, and no sooner than the device is done."""

import ctypes
import os
import weakref
from collections.abc import Callable

from weighthost._common.locks import reentrant_lock
from weighthost._common.torch import torch
from weighthost._segments import cuda
from weighthost._segments.cuda import Gpu
from weighthost._weights import awake

# Held during a release on a GPU, which must not meet a context that is being suspended.
lock = reentrant_lock()

_libc = ctypes.CDLL(None)
_postponed: list[Callable[[], None]] = []
# By a capture's number: a semaphore that CUDA posts at the graph's end, and what the graph reads.
_in_graphs: dict[int, tuple[object, set[object]]] = {}


def when_unreachable(owner: object, gpu: Gpu | None, release: Callable[[], None]) -> None:
    """Call `release` once nothing refers to `owner`, after the work queued on `gpu`."""
    pid = os.getpid()

    def finalize() -> None:
        if gpu is None:
            release()
        elif os.getpid() != pid:
            # A forked child cannot call CUDA, not even from a destructor at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(release))
        else:
            with lock:
                # Synchronising would wake the process, or spoil the graph that is being captured.
                if awake.has_given_back or torch.cuda.is_current_stream_capturing():
                    _postponed.append(finalize)
                else:
                    gpu.release("cuCtxSynchronize")
                    release()

    # At exit other threads may still be reading, and the kernel is about to clean up anyway.
    weakref.finalize(owner, finalize).atexit = False


def keep_for_graph(kept: object, gpu: Gpu) -> None:
    """Refer to `kept` until the graph that the current stream is capturing has been destroyed."""
    stream = torch.cuda.current_stream().cuda_stream
    graph, capture = ctypes.c_void_p(), ctypes.c_uint64()
    with gpu.current():
        cuda.call("cuStreamGetCaptureInfo_v2", stream, ctypes.c_int(), capture, graph, None, None)
        if capture.value not in _in_graphs:
            # CUDA reports the graph's end on a thread of its own, where Python may not run.
            ended = (ctypes.c_uint64 * 16)()  # A sem_t takes 32 bytes in glibc, and 128 in musl.
            _libc.sem_init(ended, 0, 0)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(ended))  # That may be after Python's end.
            post = ctypes.cast(_libc.sem_post, ctypes.c_void_p)
            token = cuda.fetch(
                "cuUserObjectCreate", ended, post, 1, cuda.USER_OBJECT_NO_DESTRUCTOR_SYNC
            )
            cuda.call("cuGraphRetainUserObject", graph, token, 1, cuda.GRAPH_USER_OBJECT_MOVE)
            _in_graphs[capture.value] = ended, set()
    _in_graphs[capture.value][1].add(kept)


def is_in_a_graph(kept: object) -> bool:
    return any(kept in held for _, held in list(_in_graphs.values()))


def catch_up() -> None:
    """Do the releases that had to wait for a capture's end, a graph's end, or the context."""
    for capture, (ended, _) in list(_in_graphs.items()):
        if _libc.sem_trywait(ended) == 0:
            _in_graphs.pop(capture, None)
    due, _postponed[:] = _postponed[:], []
    for finalize in due:
        finalize()

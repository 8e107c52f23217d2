"""Shared memory, with no torch: its kinds, and one way each to write, copy and hash it.

A segment is one allocation that other processes map by its file descriptor. Its kinds (`memfd`,
`vmm` and `ipc`) have the interface in `base`: create, fill, export, map. Whoever makes a version
uses the `writer`, which borrows parts from the daemon (`reusable`), and has `layout` decide which
of them serve again and where the rest goes. Bytes come as `spans`. The `copier` puts them into
segments, and `hashing` reads the same spans. `cuda`, `nvml` and `pages` ask the driver and the
kernel.
"""

from weighthost._segments.base import SegmentKind
from weighthost._segments.cuda import Gpu
from weighthost._segments.ipc import Ipc
from weighthost._segments.memfd import Memfd
from weighthost._segments.vmm import Vmm
from weighthost.errors import ProtocolError


def kind_named(name: str, gpu: Gpu | None) -> SegmentKind:
    """What maps a segment or a file of this kind, for a model on `gpu`."""
    if name in ("memfd", "file"):
        return Memfd()
    if gpu is None:
        raise ProtocolError(f"a {name} segment cannot belong to a model on the CPU")
    return Vmm(gpu) if name == "vmm" else Ipc(gpu)

"""Shared memory, with no torch: its kinds, and one way each to write, copy and hash it.

A segment is one allocation that other processes map by its file descriptor. Its kinds (`memfd`,
`vmm` and `ipc`) have the interface in `base`: create, fill, export, map. Whoever makes a version
uses the `writer`, which borrows parts from the daemon (`reusable`), decides which of them serve
again (`reuse`), and lays out the rest (`layout`). Bytes come as `spans`. The `copier` puts them
into segments, on a GPU by way of the `staged` buffers, and a parked segment takes the `pinned`
copy. `hashing` and `comparing` read the same spans. `cuda`, `nvml` and `pages` ask the driver and
the kernel.
"""

from weighthost._protocol.manifest import Kind
from weighthost._segments.base import SegmentKind
from weighthost._segments.ipc import Ipc
from weighthost._segments.memfd import Memfd
from weighthost._segments.vmm import Vmm

KINDS: dict[Kind, type[SegmentKind]] = {"vmm": Vmm, "ipc": Ipc, "memfd": Memfd}

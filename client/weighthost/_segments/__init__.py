"""The kinds of segment, behind one interface: create, fill, export, map."""

from weighthost._protocol.manifest import Kind
from weighthost._segments.base import SegmentKind
from weighthost._segments.ipc import Ipc
from weighthost._segments.memfd import Memfd
from weighthost._segments.vmm import Vmm

KINDS: dict[Kind, type[SegmentKind]] = {"vmm": Vmm, "ipc": Ipc, "memfd": Memfd}

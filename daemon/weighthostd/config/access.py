"""Who is at the other end of a connection, by the kernel's word, and what they may do."""

import contextlib
import ctypes
import errno
import functools
import os
import pwd
import shlex
import socket
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from weighthost._common import linux
from weighthost._protocol.names import builder_in
from weighthost.errors import AccessDeniedError

_SO_PEERGROUPS = 59

# Python's getsockopt takes at most 1,024 bytes, and a directory's user can be in more groups.
_libc = ctypes.CDLL(None, use_errno=True)

# Who has one right: pairs of "user" or "group", and an id.
Rights = frozenset[tuple[str, int]]


@dataclass(frozen=True)
class Peer:
    """`pid` is None for a process in a PID namespace that the daemon cannot see into."""

    pid: int | None
    uid: int
    groups: frozenset[int]
    # gVisor has no SO_PEERGROUPS, and its older releases answer SO_PEERCRED with the daemon's own.
    has_all_groups: bool = True
    is_unknown: bool = False

    @classmethod
    def of(cls, sock: socket.socket) -> "Peer":
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, gid = struct.unpack("iII", credentials)
        others, unknown = _supplementary_groups(sock), pid == os.getpid()
        groups = frozenset((gid, *(others or ())))
        return cls(None if unknown else pid or None, uid, groups, others is not None, unknown)

    @property
    def caveat(self) -> str:
        """To be added to a refusal."""
        unseen = ". This kernel hides supplementary groups, so only the primary group counts"
        return "" if self.has_all_groups else unseen

    @functools.cached_property
    def user(self) -> str:
        return user_name(self.uid)

    def is_among(self, rights: Rights) -> bool:
        return ("user", self.uid) in rights or any(("group", gid) in rights for gid in self.groups)

    def watch(self) -> int | None:
        """A descriptor that becomes readable when the process ends, if one is to be had."""
        with contextlib.suppress(OSError):
            return linux.pidfd_open(self.pid) if self.pid else None
        return None


def user_name(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def _supplementary_groups(sock: socket.socket) -> list[int] | None:
    for count in (64, 65536):  # The latter is the kernel's NGROUPS_MAX.
        groups, size = (ctypes.c_uint * count)(), ctypes.c_uint(4 * count)
        option = (socket.SOL_SOCKET, _SO_PEERGROUPS, groups, ctypes.byref(size))
        if _libc.getsockopt(sock.fileno(), *option) == 0:
            return groups[: size.value // 4]
        if ctypes.get_errno() != errno.ERANGE:
            break
    return None


@dataclass(frozen=True)
class Rule:
    """Loading includes attaching."""

    attach: Rights = frozenset()
    load: Rights = frozenset()

    @property
    def audience(self) -> Rights:
        return self.attach | self.load


@dataclass(frozen=True)
class Access:
    """The daemon's own user and root have every right. A model's own rule replaces `default`.

    A build is its builder's alone, whatever the rules say.
    """

    owner: int
    default: Rule = Rule()
    models: Mapping[str, Rule] = field(default_factory=dict)
    builder_of: Callable[[str], int | None] = field(default=builder_in, compare=False)

    def rule(self, name: str) -> Rule:
        builder = self.builder_of(name)
        if builder is None:
            return self.models.get(name, self.default)
        if builder in (0, self.owner):
            return Rule()
        return Rule(load=frozenset({("user", builder)}))

    @property
    def has_other_users(self) -> bool:
        return bool(self._anybody)

    @property
    def socket_mode(self) -> int:
        # A file has one group, so with any others the daemon does the checking.
        return 0o666 if self.has_other_users else 0o600

    @functools.cached_property
    def _anybody(self) -> Rights:
        return self.default.audience.union(*(rule.audience for rule in self.models.values()))

    def is_owner(self, peer: Peer) -> bool:
        return peer.uid in (0, self.owner)

    def may_connect(self, peer: Peer) -> bool:
        return self.is_owner(peer) or peer.is_among(self._anybody)

    def may_load(self, peer: Peer, name: str) -> bool:
        return self.is_owner(peer) or peer.is_among(self.rule(name).load)

    def is_loader(self, peer: Peer) -> bool:
        """Whether the peer may load under names that have no rule of their own."""
        return self.is_owner(peer) or peer.is_among(self.default.load)

    def is_trusted_with(self, peer: Peer, name: str) -> bool:
        """Whether the peer's word for the model's bytes is enough."""
        is_build = self.builder_of(name) is not None
        return self.may_load(peer, name) or (is_build and self.is_loader(peer))

    def may_attach(self, peer: Peer, name: str) -> bool:
        return self.is_owner(peer) or peer.is_among(self.rule(name).audience)

    def _refuse_build(self, peer: Peer, name: str) -> None:
        if self.builder_of(name) is not None:
            raise AccessDeniedError(
                f"{name} is another user's build, which uid {peer.uid} may not use; load the "
                "weights in this user's own program"
            )

    def need_attach(self, peer: Peer, name: str) -> None:
        if not self.may_attach(peer, name):
            self._refuse_build(peer, name)
            raise AccessDeniedError(
                f"uid {peer.uid} may not attach {name}; ask to be among its attach_users or "
                f"attach_groups in the daemon's configuration{peer.caveat}"
            )

    def need_load(self, peer: Peer, name: str, *command: str) -> None:
        if not self.may_load(peer, name):
            self._refuse_build(peer, name)
            raise AccessDeniedError(
                f"uid {peer.uid} may attach models but not {command[0]} them; ask someone with "
                f"the right to load {name} to run `weightctl {shlex.join(command)}`"
            )

"""The supervisor's end of the socket on which the gate's thread takes orders. See gate.c."""

import ctypes
import socket
import struct
from typing import Any, NamedTuple

from weighthost.errors import DeviceError

_LOOK, _SHUT, _ANSWER, _COUNT, _FIND, _CALL, _TAKE = range(7)
_WORDS = 10
_ORDER = struct.Struct(f"{1 + _WORDS}Q512s")


class ProgramEnded(BaseException):
    """Not an Exception, so that nothing takes it for a failure to recover from."""


class Status(NamedTuple):
    data_address: int
    # Calls that have ended, calls that have begun, and callers that wait for an answer.
    left: int
    entered: int
    waiting: int
    # The size of an allocation that has failed, and of all that ever succeeded.
    wanted_bytes: int
    allocated_bytes: int
    is_shut: int
    is_exiting: int
    has_bypass: int


class Link:
    """`addresses` are those of the functions that `call` can reach, by name."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.addresses: dict[str, int] = {}
        self._data_address = self.look().data_address

    def _order(
        self, kind: int, *words: int, data: bytes = b"", fd: int | None = None
    ) -> tuple[list[int], bytes]:
        packet = _ORDER.pack(kind, *words, *[0] * (_WORDS - len(words)), data)
        try:
            socket.send_fds(self.socket, [packet], [] if fd is None else [fd])
            packet = self.socket.recv(_ORDER.size)
        except ConnectionError:
            raise ProgramEnded from None
        if not packet:
            raise ProgramEnded
        _, *results, data = _ORDER.unpack(packet)
        return results, data

    def _result(self, kind: int, *words: int, data: bytes = b"", fd: int | None = None) -> int:
        return self._order(kind, *words, data=data, fd=fd)[0][0]

    def look(self) -> Status:
        return Status(*self._order(_LOOK)[0][: len(Status._fields)])

    def shut(self, seen: int | None, seconds: float) -> bool:
        """Fails if `entered` is no longer `seen`, or if calls still run after `seconds`."""
        return bool(self._result(_SHUT, seen or 0, int(seconds * 1000)))

    def open(self) -> None:
        """Let the callers that wait go on."""
        self._order(_ANSWER, True)

    def refuse(self) -> None:
        """Have the calls that wait return an error."""
        self._order(_ANSWER, False)

    def count(self, start: str) -> int:
        """How often the program has called functions whose names begin so."""
        return self._result(_COUNT, data=start.encode())

    def find(self, name: str) -> int:
        """Only while the gate is open: a caller that waits may hold the dynamic linker's lock."""
        return self._result(_FIND, data=name.encode())

    def give(self, fd: int) -> int:
        """Copy a file descriptor into the program. Returns its number there, or else -1."""
        return ctypes.c_int(self._result(_TAKE, fd=fd)).value

    def call(self, name: str, *arguments: Any) -> int:
        """Call a function in the program, past the gate. A ctypes object goes by reference."""
        if not self.addresses[name]:
            raise DeviceError(f"the driver has no {name}; upgrade it")
        words, data = [], b""
        for each in arguments:
            if isinstance(each, int):
                words.append(each % (1 << 64))
            else:
                words.append(self._data_address + len(data))
                data += bytes(each) + bytes(-ctypes.sizeof(each) % 8)
        results, data = self._order(_CALL, self.addresses[name], *words, data=data)
        for each, word in zip(arguments, words, strict=True):
            if not isinstance(each, int):
                written = data[word - self._data_address :]
                ctypes.memmove(ctypes.addressof(each), written, ctypes.sizeof(each))
        return ctypes.c_int(results[0]).value

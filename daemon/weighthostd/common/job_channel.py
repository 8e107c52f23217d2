"""The channel that jobs travel on. A subprocess's standard input is one end of it."""

import socket
import sys

from weighthost._protocol.codec import Codec
from weighthost._transport.channel import Channel
from weighthostd.core.jobs import Message

# A manifest of 100,000 tensors takes about 20 MiB.
MAX_FRAME_BYTES = 256 << 20

_CODEC: Codec[Message] = Codec(Message)


def over(sock: socket.socket) -> Channel[Message]:
    return Channel(sock, _CODEC, MAX_FRAME_BYTES)


def to_daemon() -> Channel[Message]:
    return over(socket.socket(fileno=sys.stdin.fileno()))

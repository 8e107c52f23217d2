"""A loader's end of the channel to the daemon."""

from collections.abc import Sequence
from typing import TypeVar

from weighthost._protocol import messages
from weighthost._segments.base import Handle
from weighthost._transport.channel import Channel, batches
from weighthostd.core import jobs
from weighthostd.core.jobs import Message

R = TypeVar("R")


class DaemonChannel:
    def __init__(self, channel: Channel[Message]) -> None:
        self._channel = channel

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        for batch in batches(fds):
            self._channel.send(messages.Descriptors(0), batch)
        self._channel.send(message)

    def receive(self) -> tuple[Message, list[int]]:
        fds: list[int] = []
        while True:
            message, more = self._channel.receive()
            if not isinstance(message, messages.Descriptors):
                return message, fds
            fds += more

    def ask(
        self, request: Message, expected: type[R], ahead: Sequence[int] = ()
    ) -> tuple[R, list[int]]:
        self.send(request, ahead)
        answer, fds = self.receive()
        if isinstance(answer, messages.Failure):
            raise answer.error()
        assert isinstance(answer, expected)
        return answer, fds

    def report(self, done: int, total: int) -> None:
        self.send(messages.Progress(done, total))

    def allocate(self, gpu_uuid: str, size: int) -> Handle:
        answer, (fd,) = self.ask(jobs.Allocate(gpu_uuid, size), jobs.Allocated)
        return Handle(size, fd, answer.token)

"""A client's way to the daemon while it writes a replica."""

import dataclasses
import os
from collections.abc import Callable
from typing import TypeVar

from weighthost._protocol import messages
from weighthost._protocol.manifest import PUBLICATION, Publication
from weighthost._protocol.reports import ModelInfo
from weighthost._rpc.connection import Connection
from weighthost._segments.writer import ReplicaWriter

R = TypeVar("R")


class ClientChannel:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def ask(
        self, request: messages.Borrow | messages.Reserve, expected: type[R]
    ) -> tuple[R, list[int]]:
        answer = self._connection.request(request, expected)
        if isinstance(answer, messages.Lent):
            return answer, self._connection.take_fds(len(answer.parts))
        return answer, []

    def hand_over(
        self,
        writer: ReplicaWriter,
        request: messages.Publish,
        publication: Publication,
        meanwhile: Callable[[], None] | None = None,
    ) -> tuple[ModelInfo, ...]:
        """Returns the new version's replicas, or none if the request says that `more` follow."""
        fds = [*writer.fds, writer.host.sealed(PUBLICATION.pack(publication)).fd]
        request = dataclasses.replace(request, descriptors=len(fds))
        send = self._connection.request
        try:
            if request.more:
                send(request, messages.Reserved, fds=fds, meanwhile=meanwhile)
                return ()
            return send(request, messages.Loaded, fds=fds, meanwhile=meanwhile).models
        finally:
            os.close(fds[-1])

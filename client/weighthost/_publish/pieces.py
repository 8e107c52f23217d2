from typing import Any

from weighthost._publish import replica


def by_device(name: str, named: Any) -> None:
    pass


def publish_pieces(connection: Any, request: Any, pieces: None, contents: Any) -> Any:
    return replica.publish_pieces(connection, request, contents)

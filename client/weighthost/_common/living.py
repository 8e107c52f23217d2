"""A weak set for registries that several threads use."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Living(Generic[T]):
    """Unlike a WeakSet, this can be read while another thread adds to it."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, item: T) -> None:
        self._references.add(weakref.ref(item, self._references.discard))

    def discard(self, item: T) -> None:
        self._references.discard(weakref.ref(item))

    def __iter__(self) -> Iterator[T]:
        items = [reference() for reference in self._references.copy()]
        return iter([item for item in items if item is not None])

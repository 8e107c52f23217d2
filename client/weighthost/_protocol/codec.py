"""Frozen dataclasses to msgpack maps and back, with every field's type checked.

Unknown fields are ignored and absent ones take their default, which lets either side be
newer than the other. A union of records is told apart by a `type` field: the class's TAG.
"""

import dataclasses
import functools
import itertools
import json
import operator
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeVar, cast

import msgpack

from weighthost._protocol.names import check_metadata
from weighthost.errors import ProtocolError

T = TypeVar("T")
Convert = Callable[[Any], Any]

# Any JSON object. It travels as text, since msgpack has no room for large integers.
Metadata = dict[str, Any]


class Codec(Generic[T]):
    """Packs and unpacks one record type, or a union of them."""

    def __init__(self, annotation: object) -> None:
        self._write, self._read = _converters(annotation)

    def pack(self, value: T) -> bytes:
        return cast(bytes, msgpack.packb(self._write(value)))

    def unpack(self, data: bytes) -> T:
        try:
            plain = msgpack.unpackb(data, use_list=False)
        except (ValueError, TypeError, msgpack.UnpackException) as error:
            raise ProtocolError(f"the message is not valid msgpack ({error!r:.80})") from None
        return cast(T, self._read(plain))


def _same(value: Any) -> Any:
    return value


def _mismatch(expected: str, value: Any) -> ProtocolError:
    shown = type(value).__name__ if isinstance(value, tuple | dict) else f"{value!r:.60}"
    return ProtocolError(f"expected {expected}, got {shown}")


@functools.cache
def _converters(annotation: Any) -> tuple[Convert, Convert]:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if dataclasses.is_dataclass(annotation):
        return _record(annotation)
    if origin is dict:
        return json.dumps, lambda value: json.loads(check_metadata(_scalar(str)(value)))
    if origin is tuple:
        return _sequence(members[0])
    if origin is Literal:
        return _same, _choice(members)
    if origin in (types.UnionType, typing.Union):
        return _optional(members[0]) if members[-1] is types.NoneType else _tagged(members)
    return _same, _scalar(annotation)


def _scalar(kind: type) -> Convert:
    def read(value: Any) -> Any:
        if type(value) is kind or (kind is float and type(value) is int):
            return value
        raise _mismatch(kind.__name__, value)

    return read


def _choice(choices: tuple[str, ...]) -> Convert:
    def read(value: Any) -> Any:
        if value in choices:
            return value
        raise _mismatch("one of " + ", ".join(choices), value)

    return read


def _optional(member: Any) -> tuple[Convert, Convert]:
    write, read = _converters(member)
    return (
        lambda value: None if value is None else write(value),
        lambda value: None if value is None else read(value),
    )


def _sequence(member: Any) -> tuple[Convert, Convert]:
    write_item, read_item = _converters(member)

    def read(value: Any) -> Any:
        if type(value) is not tuple:
            raise _mismatch("an array", value)
        # Many records are quicker to check a column at a time.
        if len(value) >= 8 and (table := _table(member, value)):
            return table
        return tuple(map(read_item, value))

    return _same if write_item is _same else lambda value: list(map(write_item, value)), read


def _table(record: Any, rows: Sequence[Any]) -> tuple[Any, ...] | None:
    """The records, if each row is exactly one's fields. Any others are left to `_record`."""
    if not dataclasses.is_dataclass(record) or hasattr(record, "__post_init__"):
        return None
    fields = dataclasses.fields(record)
    if not _all_are(dict, rows) or set(map(len, rows)) != {len(fields)}:
        return None
    try:
        for field in fields:
            if not _all_are(field.type, list(map(operator.itemgetter(field.name), rows))):
                return None
    except KeyError:
        return None
    table = tuple(map(object.__new__, [cast(Any, record)] * len(rows)))
    for made, row in zip(table, rows, strict=True):
        object.__setattr__(made, "__dict__", row)
    return table


def _all_are(annotation: Any, values: Sequence[Any]) -> bool:
    if typing.get_origin(annotation) is not tuple:
        return set(map(type, values)) <= {annotation}
    member = typing.get_args(annotation)[0]
    return _all_are(tuple, values) and _all_are(member, [*itertools.chain.from_iterable(values)])


def _record(record: Any) -> tuple[Convert, Convert]:
    # A field is required if its default and its factory are both dataclasses.MISSING.
    fields = [
        (each.name, *_converters(cast(Any, each.type)), each.default is each.default_factory)
        for each in dataclasses.fields(record)
    ]

    def write(value: Any) -> Any:
        return {name: write_field(getattr(value, name)) for name, write_field, _, _ in fields}

    def read(value: Any) -> Any:
        if type(value) is not dict:
            raise _mismatch("a map", value)
        values = {}
        for name, _, read_field, required in fields:
            if name in value:
                try:
                    values[name] = read_field(value[name])
                except ProtocolError as error:
                    raise ProtocolError(f"{name}: {error}") from None
            elif required:
                raise ProtocolError(f"{record.__name__} lacks its field {name!r}")
        return record(**values)

    return write, read


def _tagged(records: tuple[type, ...]) -> tuple[Convert, Convert]:
    by_tag = {vars(record)["TAG"]: _converters(record) for record in records}
    tags = tuple(by_tag)

    def write(value: Any) -> Any:
        return {"type": value.TAG, **by_tag[value.TAG][0](value)}

    def read(value: Any) -> Any:
        if type(value) is not dict:
            raise _mismatch("a map", value)
        if value.get("type") not in tags:
            raise _mismatch(f"one of {', '.join(tags)} as the type", value.get("type"))
        return by_tag[value["type"]][1](value)

    return write, read

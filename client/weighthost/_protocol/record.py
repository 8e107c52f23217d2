"""Frozen dataclasses that cost little to define.

`dataclass(frozen=True)` compiles six methods for each class. For the protocol's many records, that
took longer than all the rest of `import weighthost`.
"""

import dataclasses
import operator
from typing import Any, NoReturn, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def record(cls: type[T]) -> type[T]:
    made: Any = cls
    made.__doc__ = made.__doc__ or made.__name__  # dataclass is slow to write one.
    fields = dataclasses.fields(dataclasses.dataclass(made, init=False, repr=False, eq=False))
    names = tuple(field.name for field in fields)
    defaults = {
        each.name: each.default for each in fields if each.default is not dataclasses.MISSING
    }
    known, check = frozenset(names), getattr(cls, "__post_init__", None)

    def initialise(self: object, /, *arguments: object, **keywords: object) -> None:
        values = vars(self)
        values.update(defaults)
        values.update(zip(names, arguments, strict=False), **keywords)
        if values.keys() != known or len(arguments) + len(keywords) > len(names):
            raise TypeError(f"{cls.__name__} takes {', '.join(names)}")
        if check:
            check(self)

    made.__init__, made.__setattr__, made.__delattr__ = initialise, _refuse, _refuse
    made.__eq__ = lambda self, other: type(self) is type(other) and vars(self) == vars(other)
    compared = operator.attrgetter("__class__", *names)
    made.__hash__ = lambda self: hash(compared(self))
    made.__repr__ = lambda self: f"{cls.__name__}({vars(self)})"
    return cls


def _refuse(self: object, name: str, *value: object) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot change {name}")

"""Dataclasses to JSON and back. A field that the JSON lacks takes its default."""

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

Kind = TypeVar("Kind")


class Record:
    """Lets a result's fields be read as keys too, like its JSON form."""

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self, name)
        except AttributeError:
            raise KeyError(name) from None


class Row(Record, Mapping[str, Any]):
    """A record that also serves wherever its JSON form would."""

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {each.name: to_json(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return [to_json(each) for each in value]
    if isinstance(value, dict):
        return {key: to_json(each) for key, each in value.items()}
    return value.value if isinstance(value, enum.Enum) else value


def from_json(kind: type[Kind], data: Any) -> Kind:
    """Raises TypeError, ValueError or LookupError where the data does not fit."""
    made: Kind = _convert(kind, data)
    return made


_hints = functools.cache(typing.get_type_hints)


def _convert(kind: Any, data: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if data is None else _convert(arguments[0], data)
    if origin is dict:
        return {key: _convert(arguments[1], each) for key, each in dict(data).items()}
    if origin is not None:
        return origin(_convert(arguments[0], each) for each in data)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        hints = _hints(kind)
        return kind(**{name: _convert(hints[name], data[name]) for name in hints if name in data})
    if issubclass(kind, tuple):  # a named one
        return kind(*map(_convert, _hints(kind).values(), data))
    if issubclass(kind, enum.Enum):
        return kind(data)
    if not isinstance(data, int | float if kind in (int, float) else kind):
        raise TypeError(f"expected {kind.__name__}, not {type(data).__name__}")
    return data

"""Dataclasses to JSON and back. A field that the JSON lacks takes its default."""

import dataclasses
import enum
import functools
import operator
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

Kind = TypeVar("Kind")
Reader = Callable[[Any], Any]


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
    made: Kind = _reader(typing.cast(type, kind))(data)
    return made


@functools.cache
def _field_readers(kind: Any) -> dict[str, Reader]:
    return {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}


@functools.cache
def _reader(kind: Any) -> Reader:
    """Made once for each type, since a run of many ranks has millions of values."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is not None:
        inner = _reader(arguments[1] if origin is dict else arguments[0])
        if origin in (types.UnionType, typing.Union):
            return lambda data: None if data is None else inner(data)
        if origin is dict:
            return lambda data: {key: inner(each) for key, each in dict(data).items()}
        return lambda data: origin(map(inner, data))
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        return lambda data: kind(
            **{
                name: read(data[name])
                for name, read in _field_readers(kind).items()
                if name in data
            }
        )
    if issubclass(kind, tuple):  # a named one
        return lambda data: kind(*map(operator.call, _field_readers(kind).values(), data))
    if issubclass(kind, enum.Enum):
        return typing.cast(Reader, kind)
    return functools.partial(_checked, kind, (int, float) if kind in (int, float) else (kind,))


def _checked(kind: type, accepted: tuple[type, ...], data: Any) -> Any:
    if not isinstance(data, accepted):
        raise TypeError(f"expected {kind.__name__}, not {type(data).__name__}")
    return data

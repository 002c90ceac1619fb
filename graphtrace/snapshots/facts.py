"""Reads what opens every message of a watched process (csrc/watch/facts.cpp)."""

from typing import Any

from graphtrace.model.messages import (
    Ending,
    Facts,
    Failure,
    Identity,
    Occasion,
    Pauses,
    Room,
    Segment,
)
from graphtrace.model.places import Frame
from graphtrace.snapshots.decode import device_name, read_resident
from graphtrace.snapshots.wire import Message

NUMBERS = ["time", "step", "live", "live_on_cpu", "floor", "clock", "backward_passes"]
NUMBERS += ["reserved", "modules", "inherited_clock", "is_forked", "has_heap", "oldest_run"]


def read_facts(message: Message) -> Facts:
    number = message.number
    variables = (each.partition("=") for each in message.texts("identity.variables"))
    return Facts(
        occasion=Occasion(number("occasion")),
        **{name: number(name) for name in NUMBERS if name in message},
        resident=read_resident(message),
        cuda_note=message.text("cuda_note"),
        fault=message.text("fault"),
        identity=Identity(
            {name: value for name, _, value in variables},
            message.text("identity.name"),
            *(number(f"identity.{name}") for name in ("rank", "world_size", "worker")),
        ),
        pauses=Pauses(*(number(f"pauses.{name}") for name in ("count", "seconds", "longest"))),
        failure=_failure(message) if number("failure.count") else None,
        ending=Ending(number("ending")) if "ending" in message else Ending.UNKNOWN,
        rooms={device: Room(**row) for device, row in _by_device(message, "rooms")},
        segments=[Segment(device, **row) for device, row in _by_device(message, "segments")],
    )


def _failure(message: Message) -> Failure:
    numbers = {name: column.item() for name, column in message.table("failure").items()}
    stack = map(
        Frame,
        message.texts("failure_stack.file"),
        message.column("failure_stack.line").tolist(),
        message.texts("failure_stack.function"),
        message.column("failure_stack.author").tolist(),
    )
    return Failure(device_name(numbers.pop("device")), **numbers, stack=tuple(stack))


def _by_device(message: Message, table: str) -> list[tuple[str, dict[str, Any]]]:
    columns = message.table(table)
    devices = columns.pop("device").tolist() if columns else []
    return [
        (device_name(device), {name: column.item(at) for name, column in columns.items()})
        for at, device in enumerate(devices)
    ]

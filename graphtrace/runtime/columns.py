"""Finishes the extension's site columns: raw symbols and addresses become names."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from graphtrace.runtime.module_names import module_path
from graphtrace.snapshots.schema import Array, Frames, SiteRows
from graphtrace.snapshots.sites import Sites


def device_name(index: int) -> str:
    return "cpu" if index < 0 else f"cuda:{index}"


def read_sites(columns: dict[str, Any], name_modules: bool = True) -> Sites:
    strings: list[str] = columns["strings"]
    sites = dict(columns["sites"])
    added: dict[str, int] = {}

    def column(texts: Iterable[str]) -> Array:
        ids = [added.setdefault(text, len(strings) + len(added)) for text in texts]
        return np.array(ids, np.int32)

    modules = (sites.pop("module_address"), sites.pop("module_type"), sites["module_class"])
    scanned: list[bool] = [] if name_modules else [True]
    sites["module"] = column(
        (module_path(address, kind, scanned) if address else None) or strings[name]
        for address, kind, name in zip(*(each.tolist() for each in modules), strict=True)
    )
    sites["op"] = column(_op_name(strings[op]) for op in sites["op"].tolist())
    sites["device"] = column(map(device_name, sites["device"].tolist()))
    strings += added
    return Sites(strings, Frames(**columns["frames"]), SiteRows(**sites))


def _op_name(symbol: str) -> str:
    """The native stack gives the C++ struct, add_Tensor; RecordFunction gives aten::add."""
    return symbol if not symbol or "::" in symbol else _ops().get(symbol, f"aten::{symbol}")


@functools.cache
def _ops() -> dict[str, str]:
    return {
        name.removeprefix("aten::").replace(".", "_"): name.partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    }

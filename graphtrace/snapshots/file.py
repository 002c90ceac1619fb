"""The snapshot file: a zip of one JSON header and one raw little-endian array a column."""

import dataclasses
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from graphtrace.errors import FileFormatError
from graphtrace.model.authors import Author
from graphtrace.model.files import replacing
from graphtrace.model.paths import Link
from graphtrace.model.records import from_json, to_json
from graphtrace.snapshots.heap import HOST_TABLES, TABLES, Heap, Moment
from graphtrace.snapshots.schema import PHASES, Array, HostTables, Kind, Sight
from graphtrace.source.sources import Sources

FORMAT, VERSION = "graphtrace-snapshot", 2
HEADER = "header.json"
LARGEST_UNPACKED = 8 << 30  # about 50 million nodes
LARGEST_HEADER = 512 << 20
DTYPES = ("|b1", "|u1", "<i2", "<i4", "<i8")
ADDED_IN_VERSION_2 = {
    "nodes": ("clock", "backwards", "ran"),
    "buffers": ("read",),
    "site_rows": ("serial", "used"),
}


def _tables(heap: Heap) -> dict[str, object]:
    host = vars(heap.host) if heap.host else {}
    return {n: getattr(heap, n) for n in TABLES} | {f"host_{n}": t for n, t in host.items()}


def write(heap: Heap, path: Path) -> None:
    columns = {
        f"{table}.{name}": column
        for table, content in _tables(heap).items()
        for name, column in vars(content).items()
    }
    header = {
        "format": FORMAT,
        "version": VERSION,
        "dtypes": {name: column.dtype.str for name, column in columns.items()},
        "strings": heap.strings,
        "moment": to_json(heap.moment),
        "sources": heap.sources.to_json(),
    }
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr(HEADER, json.dumps(header))
        for name, column in columns.items():
            archive.writestr(name, column.tobytes())


def read(path: Path) -> Heap:
    with open(path, "rb") as file:
        if file.read(4) != b"PK\x03\x04":
            raise FileFormatError(f"{path} is not a graphtrace snapshot")
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(archive, path)
        except FileFormatError:
            raise
        except (
            *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
            *(LookupError, TypeError, ValueError, AttributeError),
        ) as error:
            raise FileFormatError(f"{path} is truncated or damaged ({error!r})") from error


def check_version(header: Any, name: str, newest: int, path: Path) -> None:
    if not isinstance(header, dict) or header.get("format") != name:
        raise FileFormatError(f"{path} is not a {name.replace('-', ' ')}")
    if header["version"] > newest:
        raise FileFormatError(
            f"{path} has format version {header['version']}, newer than the version {newest} "
            "that this graphtrace reads: upgrade graphtrace"
        )


def _read(archive: zipfile.ZipFile, path: Path) -> Heap:
    sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    if sum(sizes.values()) > LARGEST_UNPACKED or sizes.get(HEADER, 0) > LARGEST_HEADER:
        raise FileFormatError(
            f"{path} is too large: unpacked, the limit is {LARGEST_UNPACKED >> 30} GiB, "
            f"and {LARGEST_HEADER >> 20} MiB for the header"
        )

    def unpack(name: str) -> bytes:
        with archive.open(name) as entry:  # a bounded read, in case the entry lies about its size
            return entry.read(sizes[name] + 1)

    header = json.loads(unpack(HEADER)) if HEADER in sizes else None
    check_version(header, FORMAT, VERSION, path)
    assert header

    def column(name: str) -> Array:
        return np.frombuffer(unpack(name), DTYPES[DTYPES.index(header["dtypes"][name])])

    tables: dict[str, Any] = {}
    for table, cls in TABLES.items():
        missing = ADDED_IN_VERSION_2.get(table, ()) if header["version"] == 1 else ()
        names = [field.name for field in dataclasses.fields(cls) if field.name not in missing]
        columns = {name: column(f"{table}.{name}") for name in names}
        unknown = np.zeros(len(columns[names[0]]), np.int64)
        tables[table] = cls(**columns, **dict.fromkeys(missing, unknown))
    heap = Heap(
        strings=[str(text) for text in header["strings"]],
        moment=from_json(Moment, header["moment"]),
        sources=Sources.from_json(header["sources"]),
        **tables,
    )
    if heap.moment.host:
        host: dict[str, Any] = {
            table: cls(*(column(f"host_{table}.{each.name}") for each in dataclasses.fields(cls)))
            for table, cls in HOST_TABLES.items()
        }
        heap.host = HostTables(**host)
    _validate(heap)
    return heap


def _validate(heap: Heap) -> None:
    """The graph routines trust their indexes, so a bad one must stop here."""
    for table, content in _tables(heap).items():
        if len({len(column) for column in vars(content).values()}) != 1:
            raise ValueError(f"the columns of {table} differ in length")
    v, e, t, n, b = heap.vertices, heap.edges, heap.tensors, heap.nodes, heap.buffers
    f, s = heap.frames, heap.site_rows
    texts = [v.type, v.name, t.shape, t.dtype, b.device, f.file, f.function, s.op, s.landmark]
    texts += [
        s.module,
        s.module_class,
        s.device,
        e.label[(e.link != Link.INDEX) & (e.link != Link.NEXT)],
    ]
    ranges = [
        (0, len(heap.strings), texts),
        (0, len(heap), [e.source, e.target, t.vertex, n.vertex, b.vertex, np.diff(e.source)]),
        (-1, len(heap), [t.buffer]),
        (-1, len(s.op), [n.site, b.site, s.forward]),
        (0, len(f.file) + 1, [s.first_frame, s.depth, s.first_frame + s.depth]),
        (0, len(Kind), [v.kind]),
        (0, len(Author), [v.author, f.author]),
        (0, Link.ENTRY, [e.link]),
        (0, len(Sight), [e.sight]),
        (0, len(PHASES), [s.phase]),
    ]
    if heap.host:
        v, e, sizes = heap.host.vertices, heap.host.edges, heap.host.sizes
        texts = [v.type, v.name, sizes.item_type, e.label[e.link != Link.INDEX]]
        ranges += [
            (0, len(heap.strings), texts),
            (0, len(v.kind), [e.source, e.target, np.diff(e.source)]),
            (1, len(v.kind), [e.target - e.source]),  # a parent comes before its children
            (-1, len(v.kind), [sizes.sharer]),
            (0, 1, [np.array([len(v.kind) - len(sizes.items)])]),
            (0, len(Kind), [v.kind]),
            (0, len(Author), [v.author]),
            (0, Link.ENTRY, [e.link]),
        ]
    for lowest, end, columns in ranges:
        if any(len(each) and (each.min() < lowest or each.max() >= end) for each in columns):
            raise ValueError("an index is out of range")

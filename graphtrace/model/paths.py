"""A path as a structure. Its text is for people, and nothing is decided from that."""

import re
from enum import IntEnum
from typing import NamedTuple

DIGITS = re.compile(r"\d+")
ANY_ITEM = "[*]"


class Link(IntEnum):
    """How an edge reads in a path. Mirrors csrc/capture/heap.h, and is part of the file format."""

    ATTRIBUTE = 0  # .label, which is also how globals and locals read
    INDEX = 1  # [label], a number
    KEY = 2  # ['label']
    ITEM = 3  # [*]
    DICT_KEY = 4  # .keys()
    INNER = 5  # .<label>, which Python code cannot name
    CLOSURE = 6  # to a cell
    CONTENT = 7  # reads as nothing: to an instance's dict, or to a cell's value
    GRAD_FN = 8
    NEXT = 9  # .next_functions[label][0]
    SAVED = 10  # ._saved_label
    DATA = 11  # from a tensor to its storage
    PART = 12  # .label, inside torch or NumPy
    ENTRY = 13  # from outside the heap; only the analysis makes these


SUBSCRIPTS = (Link.INDEX, Link.KEY, Link.ITEM)
_FORMS = {
    Link.ATTRIBUTE: ".{}",
    Link.INDEX: "[{}]",
    Link.KEY: "[{!r}]",
    Link.ITEM: ANY_ITEM,
    Link.DICT_KEY: ".keys()",
    Link.INNER: ".<{}>",
    Link.CLOSURE: ".<closure>",
    Link.CONTENT: "",
    Link.GRAD_FN: ".grad_fn",
    Link.NEXT: ".next_functions[{}][0]",
    Link.SAVED: "._saved_{}",
    Link.DATA: ".data",
    Link.PART: ".{}",
}


class Hop(NamedTuple):
    """One reference. A * in an attribute's label stands for any number."""

    link: Link
    label: str = ""

    def __str__(self) -> str:
        return _FORMS[self.link].format(self.label)

    @property
    def general(self) -> "Hop":
        """With its key or its numbers left open."""
        if self.link in SUBSCRIPTS:
            return Hop(Link.ITEM)
        return Hop(self.link, DIGITS.sub("*", self.label))


GRAD = Hop(Link.ATTRIBUTE, "grad")


class Anchorage(IntEnum):
    """What keeps the start of a path alive. Fingerprints depend on these numbers."""

    NAME = 0  # a module, a running function, or a closure's variable
    NATIVE = 1
    NATIVE_OBJECT = 2  # a Python object that only native code refers to
    NATIVE_SHARE = 3  # an unexplained reference to something that also has a name
    CYCLE = 4
    AUTOCAST = 5
    CUBLAS = 6
    FAILED_BACKWARD = 7
    PROFILER = 8
    STREAM = 9


_ROOT_FORMS = {
    Anchorage.NAME: "{name}",
    Anchorage.NATIVE: "{what} held by native code",
    Anchorage.NATIVE_OBJECT: "<{what} held by native code>",
    Anchorage.NATIVE_SHARE: "native code",
    Anchorage.CYCLE: "reference cycle through {what}",
    Anchorage.AUTOCAST: "the autocast weight cache",
    Anchorage.CUBLAS: "cuBLAS workspaces",
    Anchorage.FAILED_BACKWARD: "the autograd engine's queue, after a failed backward",
    Anchorage.PROFILER: "the profiler, which is recording shapes",
    Anchorage.STREAM: "freed blocks that a CUDA stream may still use",
}


class Root(NamedTuple):
    anchorage: Anchorage
    name: str = ""
    type: str = ""
    file: str = ""  # that allocated, where there is no name
    line: int = 0

    def __str__(self) -> str:
        what = f"{self.type} {self.name}".strip()
        what += f" from {self.file}:{self.line}" if self.file else ""
        return _ROOT_FORMS[self.anchorage].format(name=self.name, what=what)


class Path(NamedTuple):
    root: Root
    hops: tuple[Hop, ...] = ()

    def __str__(self) -> str:
        return str(self.root) + "".join(map(str, self.hops))

    def then(self, hop: Hop) -> "Path":
        return Path(self.root, (*self.hops, hop))

    @property
    def general(self) -> "Path":
        return Path(self.root, tuple(hop.general for hop in self.hops))

    def covers(self, other: "Path") -> bool:
        """Whether its wildcards match the other's keys and numbers."""
        return (self.root, len(self.hops)) == (other.root, len(other.hops)) and all(
            mine in (theirs, theirs.general)
            for mine, theirs in zip(self.hops, other.hops, strict=True)
        )

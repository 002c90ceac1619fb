"""Reads the messages of named columns that csrc/support/wire.h writes."""

import io
import struct
from typing import IO, Any

import numpy as np

from graphtrace.snapshots.schema import Array

_HEAD, _LENGTH = struct.Struct("=cQ"), struct.Struct("=I")


class Message:
    def __init__(self, stream: IO[bytes]) -> None:
        """Raises EOFError if the writer stopped short."""
        self._sections: dict[str, tuple[str, bytes]] = {}
        while True:
            name = b"".join(iter(lambda: _exactly(stream, 1), b"\0")).decode()
            letter, size = _HEAD.unpack(_exactly(stream, _HEAD.size))
            if not name:
                return
            self._sections[name] = letter.decode(), _exactly(stream, size)

    @classmethod
    def of(cls, content: bytes) -> "Message":
        return cls(io.BytesIO(content))

    def __contains__(self, name: str) -> bool:
        return name in self._sections

    def column(self, name: str) -> Array:
        letter, content = self._sections[name]
        return np.frombuffer(content, letter)

    def table(self, name: str) -> dict[str, Array]:
        return {
            each.removeprefix(f"{name}."): self.column(each)
            for each, (letter, _) in self._sections.items()
            if each.startswith(f"{name}.") and letter != "s"
        }

    def number(self, name: str) -> Any:
        return self.column(name).item()

    def texts(self, name: str) -> list[str]:
        content, found, at = self._sections[name][1], [], 0
        while at < len(content):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(content, at)[0]
            found.append(content[start:at].decode(errors="surrogatepass"))
        return found

    def text(self, name: str) -> str:
        return self.texts(name)[0]


def _exactly(stream: IO[bytes], size: int) -> bytes:
    content = stream.read(size)
    if len(content) < size:
        raise EOFError
    return content

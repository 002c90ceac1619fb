"""The text of the code that ran. A file that has been edited since has none."""

import contextlib
import importlib.util
import os
import struct
import tokenize

LARGEST_FILE = 16 << 20
CLOCK_SLACK = 0.02  # a process's start is known only to the kernel's tick
_BYTECODE_HEADER = struct.Struct("<4sIII")


class Texts:
    def __init__(self, process_started: float) -> None:
        self._started = process_started + CLOCK_SLACK
        self.cell_names: dict[str, str] = {}  # such as In[2], by file
        self._texts: dict[str, str] = {}
        self._loaded_by: dict[str, float] = {}  # a time by which the process had read the file

    def add(self, file: str, text: str) -> None:
        self._texts[file] = text

    def saw_running(self, file: str, time: float) -> None:
        self._loaded_by[file] = min(self._loaded_by.get(file, time), time)

    def was_read_at_start(self, file: str) -> None:
        self.saw_running(file, self._started)

    def of(self, file: str) -> str:
        """Remembers the answer, so ask early."""
        if file not in self._texts:
            self._texts[file] = ""
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                status = os.stat(file)
                if 0 < status.st_size <= LARGEST_FILE and self._is_what_ran(file, status):
                    with tokenize.open(file) as source:
                        self._texts[file] = source.read()
        return self._texts[file]

    def _is_what_ran(self, file: str, status: os.stat_result) -> bool:
        if status.st_mtime <= self._started:
            return True
        if status.st_mtime > self._loaded_by.get(file, status.st_mtime):
            return False
        # It changed after the start, and perhaps after its import. Its bytecode may tell.
        with (
            contextlib.suppress(OSError, struct.error),
            open(importlib.util.cache_from_source(file), "rb") as bytecode,
        ):
            _, by_hash, time, size = _BYTECODE_HEADER.unpack(bytecode.read(_BYTECODE_HEADER.size))
            return bool(by_hash) or (time, size) == (int(status.st_mtime), status.st_size)
        return True

"""What a library's file is told of a failure."""

from dataclasses import dataclass

from graphtrace.model.paths import Path
from graphtrace.model.places import Frame
from graphtrace.model.report import Shortage


@dataclass(frozen=True)
class Trouble:
    verdict: Shortage
    stack: tuple[Frame, ...]
    growing: list[Path]

    def is_under(self, file: str, function: str = "") -> bool:
        return any(f.file.endswith(file) and f.function.endswith(function) for f in self.stack)

    def grows_through(self, *names: str) -> bool:
        return any(hop.label in names for path in self.growing for hop in path.hops)

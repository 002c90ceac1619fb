"""The analyses of each of a program's files, made when first needed."""

from functools import cached_property
from pathlib import Path

from graphtrace.source.autograd import Autograd
from graphtrace.source.dead import DeadVariables
from graphtrace.source.layout import Layout
from graphtrace.source.parsing import parse
from graphtrace.source.texts import Texts


class File:
    def __init__(self, name: str, text: str) -> None:
        self._name, self._text = name, text
        self._layout = Layout(parse(text), text.split("\n"))

    @cached_property
    def dead(self) -> DeadVariables:
        return DeadVariables(self._name, self._text, self._layout)

    @cached_property
    def autograd(self) -> Autograd:
        return Autograd(self._name, self._layout)


class Program(dict[str, File]):
    def __init__(self, texts: Texts, folder: Path | None = None) -> None:
        """`folder` is the one that it started in."""
        self.texts, self.folder = texts, folder or Path()

    def __missing__(self, name: str) -> File:
        is_generated = "/torchinductor_" in name
        return self.setdefault(name, File(name, "" if is_generated else self.texts.of(name)))

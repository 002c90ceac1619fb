"""Colour on a terminal, plain text in a log."""

import os
import textwrap
from typing import IO

WIDTH = 100


def wants_colour(stream: IO[str]) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def printable(text: str) -> str:
    """Names, keys and source lines are the user's data: none of it may steer the terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


class Page:
    """Lines of (text, style) pieces."""

    STYLES = {"": "", "title": "1", "bad": "1;31", "good": "32", "name": "1;33", "faint": "2"}

    def __init__(self, colour: bool) -> None:
        self._colour, self._lines = colour, list[str]()

    def line(self, *pieces: str | tuple[str, str]) -> None:
        self._lines.append("".join(map(self._styled, pieces)).rstrip())

    def paragraph(self, text: str, indent: int = 2, style: str = "") -> None:
        for line in textwrap.wrap(
            printable(text), WIDTH - indent, break_long_words=False, break_on_hyphens=False
        ):
            self.line(" " * indent, (line, style))

    def gap(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append("")

    def table(self, rows: list[list[str]], right: tuple[int, ...] = (0,)) -> None:
        rows = [list(map(printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = (
                c.rjust(w) if at in right else c.ljust(min(w, 48))
                for at, (c, w) in enumerate(zip(row, widths, strict=True))
            )
            self.line("  " + "  ".join(cells))

    def _styled(self, piece: str | tuple[str, str]) -> str:
        text, style = (piece, "") if isinstance(piece, str) else piece
        text = printable(text)
        return (
            f"\x1b[{self.STYLES[style]}m{text}\x1b[0m" if self._colour and style and text else text
        )

    def __str__(self) -> str:
        return "\n".join(self._lines).rstrip()

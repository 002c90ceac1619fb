"""[tool.graphtrace] in the project's pyproject.toml."""

import tomllib
from collections.abc import Iterable
from pathlib import Path

from graphtrace.errors import GraphtraceError


def ignore_rules(given: Iterable[str] | str = (), start: Path | None = None) -> list[str]:
    """Those given, and those of the nearest pyproject.toml at or above the working folder."""
    rules = [given] if isinstance(given, str) else list(given)
    if not _are_rules(rules):
        raise ValueError(f"ignore takes paths such as 'replay.memory', not {given!r}")
    try:
        folder = start or Path.cwd()
        files = [each / "pyproject.toml" for each in (folder, *folder.parents)]
        file = next(filter(Path.is_file, files), None)
    except OSError:  # the working folder has gone, or one above it is private
        file = None
    return rules + (_rules_in(file) if file else [])


def _are_rules(rules: object) -> bool:
    return isinstance(rules, list) and all(isinstance(each, str) and each for each in rules)


def _rules_in(file: Path) -> list[str]:
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "graphtrace" not in text:
        return []
    try:
        table = tomllib.loads(text).get("tool", {}).get("graphtrace", {})
    except tomllib.TOMLDecodeError as error:
        raise GraphtraceError(f"{file} is not valid TOML: {error}") from error
    if (
        not isinstance(table, dict)
        or table.keys() - {"ignore"}
        or not _are_rules(table.get("ignore", []))
    ):
        raise GraphtraceError(f'{file}: [tool.graphtrace] takes only ignore = ["a.path", ...]')
    return list(table.get("ignore", []))

"""The paths that the user has asked not to hear about."""

import re
from collections.abc import Iterable


class Ignore:
    """A rule matches whole names anywhere in a path, and * in it matches anything."""

    def __init__(self, rules: Iterable[str] = ()) -> None:
        self._patterns = [re.compile(_pattern(rule)) for rule in rules]

    def covers(self, paths: list[str]) -> bool:
        return any(pattern.search(path) for pattern in self._patterns for path in paths)


def _pattern(rule: str) -> str:
    pieces = re.split(r"\*+", rule.replace('"', "'"))
    return r"(?<![\w'])" + ".*".join(map(re.escape, pieces)) + r"(?!\w)"

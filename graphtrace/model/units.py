"""Numbers as people read them."""

import re


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1023.5 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}" if unit == "B" or abs(count) >= 99.95 else f"{count:.1f} {unit}"


def counted(count: float, noun: str) -> str:
    number = f"{count:,.0f}" if count >= 10 or count == int(count) else f"{count:.2g}"
    return f"{number} {noun}{'' if number == '1' else 's'}"


def duration(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(round(seconds), "second")


def parse_size(text: str) -> int:
    """GB, as a card's maker writes it, is GiB."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([KMGT])I?)?B?", text.strip().upper())
    if not found or not (count := int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))):
        raise ValueError(f"{text!r} is not a size such as 24GiB or 512MiB")
    return count

"""Splits one process's memory by cause, so that the parts add up to the kernel's figures."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from graphtrace.model.host import Cache, Cause, Figures, Host, HostProcess, Resident, Share

# Where the parts come to more than the kernel's figure, the least certain give way first.
GIVE_WAY = [Cause.FREED, Cause.NATIVE, Cause.TENSORS, Cause.PINNED]
GIVE_WAY += [Cause.ARRAYS, Cause.FIGURES, Cause.OBJECTS]
SMALLEST_UNEXAMINED, SMALLEST_MAPPED, SMALLEST_CACHE = 16 << 20, 4 << 20, 32 << 20
Causes = Counter[Cause]


def native_bytes(seen: Figures) -> int:
    """What no other cause explains. Negative if a part was overestimated."""
    return seen.resident.anonymous - sum(_known(seen, seen.tensors).values())


def _known(seen: Figures, tensors: int) -> dict[Cause, int]:
    return {
        Cause.TENSORS: max(tensors - seen.untouched, 0) + seen.tensor_objects,
        Cause.ARRAYS: seen.arrays,
        Cause.OBJECTS: seen.objects,
        Cause.FIGURES: seen.figures,
        Cause.FREED: seen.freed,
        Cause.PINNED: max(seen.pinned - seen.resident.shared, 0),
    }


def anonymous_causes(anonymous: int, tensors: int, seen: Figures | None) -> Causes:
    """At some moment, from the capture that is most like it."""
    parts = Causes(_known(seen or Figures(), tensors))
    parts[Cause.NATIVE] = max(native_bytes(seen), 0) if seen else 0
    # A process that is ending drops its tensors some time before their pages go.
    dropped = (seen.tensors if seen else 0) - tensors
    parts[Cause.TENSORS] += max(min(dropped, anonymous - parts.total()), 0)
    excess = parts.total() - anonymous
    if excess < 0:
        is_news = not seen or -excess >= SMALLEST_UNEXAMINED
        parts[Cause.UNEXAMINED if is_news else Cause.NATIVE] -= excess
    for cause in GIVE_WAY:
        given = min(max(excess, 0), parts[cause])
        parts[cause] -= given
        excess -= given
    return parts


def mapped_causes(share: Resident, resident: Resident, seen: Figures | None) -> Causes:
    """`share` is the process's part of the pages that it has `resident`."""
    mapped = seen.mapped if seen and seen.mapped >= SMALLEST_MAPPED else 0
    if seen and mapped:
        mapped = min(max(mapped + resident.file - seen.resident.file, 0), share.file)
    pinned = min(seen.pinned if seen else 0, share.shared)
    return Causes(
        {
            Cause.MAPPED_FILES: mapped,
            Cause.LIBRARIES: share.file - mapped,
            Cause.PINNED: pinned,
            Cause.SHARED: share.shared - pinned,
        }
    )


def causes_at(seen: Figures) -> Causes:
    resident = seen.resident
    anonymous = anonymous_causes(resident.anonymous, seen.tensors, seen)
    return anonymous + mapped_causes(resident, resident, seen)


def known_caches(first: Figures, now: Figures) -> list[Cache]:
    """Those that there is evidence for, if native memory has grown."""
    if native_bytes(now) - native_bytes(first) < SMALLEST_CACHE:
        return []
    has_compiled = now.compiled_graphs > first.compiled_graphs
    return [Cache.COMPILED_GRAPHS] * has_compiled + [Cache.ONEDNN] * now.has_run_onednn_ops


def shares(
    now: Mapping[Cause, int], growth: Mapping[Cause, int], paths: Mapping[Cause, Iterable[str]]
) -> list[Share]:
    """Largest first."""
    found = [
        Share(cause, now.get(cause, 0), growth.get(cause, 0), list(paths.get(cause, ())))
        for cause in Cause
        if now.get(cause) or growth.get(cause)
    ]
    return sorted(found, key=lambda each: -each.bytes)


def of_one_process(
    time: float, seen: Sequence[Figures], paths: Mapping[Cause, Iterable[str]]
) -> Host:
    """From its captures alone, so pages that it shares with other processes count in full."""
    now, growth = causes_at(seen[-1]), causes_at(seen[-1])
    growth.subtract(causes_at(seen[0]))
    process = HostProcess("this process", seen[-1].pid, now.total(), growth.total())
    return Host(
        *(time, now.total(), growth.total(), shares(now, growth, paths), [process]),
        caches=known_caches(seen[0], seen[-1]),
    )

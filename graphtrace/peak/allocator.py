"""A model of torch's CUDA caching allocator, for one stream and its default settings."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field

MIB = 1 << 20
BLOCK, LARGEST_SMALL, SMALLEST_ALONE = 512, MIB, 10 * MIB
SMALL_SEGMENT, LARGE_SEGMENT, ROUNDING = 2 * MIB, 20 * MIB, 2 * MIB
ADDRESS_SPACE = LARGE_SEGMENT << 26  # of each segment


class Exhausted(Exception):
    """The allocator would raise OutOfMemoryError."""


@dataclass(slots=True, eq=False)
class Chunk:
    pool: "Pool"
    address: int
    size: int
    is_mapped: bool = True
    is_used: bool = False
    before: "Chunk | None" = None
    after: "Chunk | None" = None


@dataclass(eq=False)
class Pool:
    page: int  # of an expandable segment
    free: list[tuple[int, int, Chunk]] = field(default_factory=list)  # by size, then address
    unmapped: list[tuple[int, int, Chunk]] = field(default_factory=list)  # by address


class Allocator:
    def __init__(self, limit: float, is_expandable: bool, newest_first: bool = False) -> None:
        """Of two equal free blocks it takes the one in the older segment, or the newer.

        Which it is depends on the version of torch, and on the addresses that the driver gives.
        """
        self.limit, self.reserved, self.most_reserved = limit, 0, 0
        self._is_expandable, self._direction = is_expandable, -1 if newest_first else 1
        self._small, self._large, self._segments = Pool(SMALL_SEGMENT), Pool(LARGE_SEGMENT), 0

    def allocate(self, size: int) -> Chunk:
        size = _rounded(max(size, 1), BLOCK)
        pool = self._small if size <= LARGEST_SMALL else self._large
        if not (chunk := self._best_fit(pool, size) or self._grow(pool, size)):
            self.empty_cache()
            if not (chunk := self._grow(pool, size)):
                raise Exhausted
        _unlist(chunk)
        least_rest = BLOCK if pool is self._small or self._is_expandable else LARGEST_SMALL + 1
        if chunk.size - size >= least_rest:
            _list(_split(chunk, size))
        chunk.is_used = True
        return chunk

    def free(self, chunk: Chunk) -> None:
        chunk.is_used = False
        _settle(chunk)

    def empty_cache(self) -> None:
        for pool in (self._large, self._small):
            for _, _, chunk in list(pool.free):
                if self._is_expandable:
                    self._unmap(chunk)
                elif not chunk.before and not chunk.after:
                    _unlist(chunk)
                    self.reserved -= chunk.size

    def _best_fit(self, pool: Pool, size: int) -> Chunk | None:
        free, at = pool.free, bisect_left(pool.free, (size,))
        if at == len(free):
            return None
        while self._is_expandable and at + 1 < len(free):
            if _room(free[at + 1][2]) >= _room(free[at][2]):
                break
            at += 1
        return free[at][2]

    def _reserve(self, size: int) -> bool:
        if self.reserved + size > self.limit:
            return False
        self.reserved += size
        self.most_reserved = max(self.most_reserved, self.reserved)
        return True

    def _new_segment(self, pool: Pool, size: int, is_mapped: bool) -> Chunk:
        self._segments += self._direction
        return _list(Chunk(pool, self._segments * ADDRESS_SPACE, size, is_mapped))

    def _grow(self, pool: Pool, size: int) -> Chunk | None:
        if self._is_expandable:
            return self._expand(pool, size)
        whole = pool.page if size < SMALLEST_ALONE else _rounded(size, ROUNDING)
        return self._new_segment(pool, whole, True) if self._reserve(whole) else None

    def _expand(self, pool: Pool, size: int) -> Chunk | None:
        """Maps pages at the lowest address where there is a long enough run that is not in use."""
        starts = (c.before if c.before and not c.before.is_used else c for *_, c in pool.unmapped)
        chunk = next((each for each in starts if _has_run_of(each, size)), None)
        # torch reserves addresses for a little more than the whole card.
        addresses = _rounded(int(min(self.limit * 9 / 8, ADDRESS_SPACE)), pool.page)
        chunk = chunk or self._new_segment(pool, max(addresses, _rounded(size, pool.page)), False)
        if not chunk.is_mapped:
            chunk = self._map(chunk, size)
        while chunk and chunk.size < size and chunk.after:
            chunk = self._map(chunk.after, size - chunk.size)
        return chunk

    def _map(self, chunk: Chunk, size: int) -> Chunk | None:
        size = min(_rounded(size, chunk.pool.page), chunk.size)
        if not self._reserve(size):
            return None
        _unlist(chunk)
        if size < chunk.size:
            _list(_split(chunk, size))
        chunk.is_mapped = True
        return _settle(chunk)

    def _unmap(self, chunk: Chunk) -> None:
        page = chunk.pool.page
        start, end = _rounded(chunk.address, page), (chunk.address + chunk.size) // page * page
        if start >= end:
            return
        _unlist(chunk)
        if start > chunk.address:
            head, chunk = chunk, _split(chunk, start - chunk.address)
            _list(head)
        if end < start + chunk.size:
            _list(_split(chunk, end - start))
        chunk.is_mapped = False
        self.reserved -= chunk.size
        _settle(chunk)


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _room(chunk: Chunk) -> int:
    return chunk.size + (chunk.after.size if chunk.after and not chunk.after.is_mapped else 0)


def _has_run_of(chunk: Chunk | None, size: int) -> bool:
    while chunk and not chunk.is_used and size > 0:
        size, chunk = size - chunk.size, chunk.after
    return size <= 0


def _place(chunk: Chunk) -> tuple[list[tuple[int, int, Chunk]], tuple[int, int]]:
    if chunk.is_mapped:
        return chunk.pool.free, (chunk.size, chunk.address)
    return chunk.pool.unmapped, (0, chunk.address)


def _list(chunk: Chunk) -> Chunk:
    chunks, key = _place(chunk)
    insort(chunks, (*key, chunk))
    return chunk


def _unlist(chunk: Chunk) -> None:
    chunks, key = _place(chunk)
    del chunks[bisect_left(chunks, key)]


def _split(chunk: Chunk, size: int) -> Chunk:
    """Leaves `size` in the chunk, and returns the rest."""
    rest = Chunk(chunk.pool, chunk.address + size, chunk.size - size, chunk.is_mapped)
    rest.before, rest.after = chunk, chunk.after
    if chunk.after:
        chunk.after.before = rest
    chunk.size, chunk.after = size, rest
    return rest


def _settle(chunk: Chunk) -> Chunk:
    """Joins it with its neighbours of the same kind, and lists it."""
    for is_before, other in ((True, chunk.before), (False, chunk.after)):
        if other and not other.is_used and other.is_mapped == chunk.is_mapped:
            _unlist(other)
            chunk, second = (other, chunk) if is_before else (chunk, other)
            chunk.size, chunk.after = chunk.size + second.size, second.after
            if chunk.after:
                chunk.after.before = chunk
    return _list(chunk)

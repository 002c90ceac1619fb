"""Gathers the evidence on host memory. It has no tags, so all of that is readings and source."""

from collections.abc import Iterator
from itertools import pairwise

from graphtrace.explain import kept_at
from graphtrace.explain.host import NATIVE_PATH, HostSubject, linked_by, native_finding
from graphtrace.growth.births import births_from_readings
from graphtrace.growth.judge import judge
from graphtrace.growth.suspect import TEMPORARY, Look
from graphtrace.growth.track import Track
from graphtrace.growth.usage import Usage
from graphtrace.heap.host import HostAmount, HostHolder, HostHolders, HostLedger
from graphtrace.host import causes
from graphtrace.model.authors import Author
from graphtrace.model.evidence import LARGE_BYTES, Data, Evidence, Fate, Keeper, Reading, Setting
from graphtrace.model.finding import FindingRecord
from graphtrace.model.host import HOST, Cause
from graphtrace.model.paths import Anchorage, Path
from graphtrace.model.verdict import Reason, Status
from graphtrace.source.uses import Way

# The least growth that is looked at: of a step that is repeated, of a whole job, and where the
# user's source has no statement that adds to the holder.
SMALLEST_REPEATED, SMALLEST_WATCHED, SMALLEST_UNEXPLAINED = 256 << 10, 4 << 20, 32 << 20
NOISE = 0.005  # shares of objects move a little with their reference counts
WARM_UP_STEPS = 8


def tracks(holders: HostHolders, earlier: list[HostLedger], look: Look, clock: int) -> list[Track]:
    if not earlier:
        return []
    ledgers = [*earlier, holders.ledger]
    least = SMALLEST_WATCHED if look.setting == Setting.WATCHED else SMALLEST_REPEATED
    found = []
    grown = (each.nameable for root in holders.roots for each in _growing(root, ledgers, least))
    for holder in dict.fromkeys(grown):
        amounts = [ledger.amount(holder) for ledger in ledgers]
        subject = HostSubject(holders, holder, holder.is_collection)
        evidence = _evidence(subject, ledgers, amounts, look)
        if evidence and (reason := judge(evidence)) != Reason.NO_GROWTH:
            finding = subject.finding(reason)
            found.append(_track(subject.path, holder.amount.address, evidence, finding, clock))
            found[-1].is_local = subject.is_local
    return found


def _gain(holder: HostHolder, ledgers: list[HostLedger]) -> int:
    return holder.amount.bytes - min(_bytes_then(holder, ledger) for ledger in ledgers)


def _bytes_then(holder: HostHolder, ledger: HostLedger) -> int:
    """A holder that is new may lead to what had another name, such as a method's `self`."""
    if (amount := ledger.amount(holder)).address or amount.bytes:
        return amount.bytes
    return sum(_bytes_then(child, ledger) for child in holder.children)


def _growing(holder: HostHolder, ledgers: list[HostLedger], least: int) -> Iterator[HostHolder]:
    """The deepest holders that explain the growth, or the collection that they are added to."""
    if (gain := _gain(holder, ledgers)) < least:
        return
    gains = [_gain(each, ledgers) for each in holder.children]
    has_more_items = holder.amount.items > min(each.amount(holder).items for each in ledgers) + 2
    explained = max(gains, default=0) if has_more_items else sum(gains)
    if holder.is_root or (2 * explained > gain and not linked_by(holder)):
        for child in holder.children:
            yield from _growing(child, ledgers, least)
    else:
        yield holder


def _readings(ledgers: list[HostLedger], amounts: list[HostAmount]) -> list[Reading]:
    found: list[Reading] = []
    for ledger, amount in zip(ledgers, amounts, strict=True):
        is_same = found and abs(amount.bytes - found[-1].cost) <= NOISE * amount.bytes
        cost = found[-1].cost if is_same and amount.items == found[-1].items else amount.bytes
        found.append(Reading(ledger.time, ledger.step, amount.bytes, cost, items=amount.items))
    return found


def _evidence(
    subject: HostSubject, ledgers: list[HostLedger], amounts: list[HostAmount], look: Look
) -> Evidence | None:
    holder, kept = subject.holder, subject.kept
    # A collection was too small to be seen at first. Anything else may not have been there.
    start = next(at for at, each in enumerate(amounts) if each.address)
    is_mapping = holder.cause == Cause.MAPPED_FILES
    start = max(start - (subject.piles or is_mapping or bool(linked_by(holder))), 0)
    ledgers, amounts = ledgers[start:], amounts[start:]
    readings = _readings(ledgers, amounts)
    first, now = amounts[0], amounts[-1]
    gain = now.bytes - min(each.bytes for each in amounts)
    if len(readings) < 2 or (not kept and gain < SMALLEST_UNEXPLAINED):
        return None
    if not kept and subject.root_author == Author.OURSELVES:
        return None

    rises = sum(a.cost < b.cost for a, b in pairwise(readings))
    steps = readings[-1].step - readings[0].step
    is_added_to = bool(kept and (subject.piles or kept.store.reads_itself or linked_by(holder)))
    is_added_to |= bool(kept and kept.store.how == "update") or holder.cause == Cause.FIGURES
    passes = now.items - first.items if subject.piles else 0
    if passes < 3:  # what grows is inside its items, or is made anew each time
        passes = steps or max(now.objects - first.objects, rises)
    if not is_added_to and rises < (3 if look.setting == Setting.WATCHED else 2):
        passes = 1

    usage = Usage(kept, kept_at.uses_of(subject.heap, subject.reference, kept, set()))
    is_watched = look.setting == Setting.WATCHED
    has_shrunk = any(8 * b.cost < 7 * a.cost for a, b in pairwise(readings))
    return Evidence(
        tuple(readings),
        data=Data(
            births_from_readings(tuple(readings), passes),
            is_read_again=usage.reads_again(is_unseen=subject.piles),
            is_joined=is_watched and usage.joins(anywhere=True),
            may_be_used=usage.may_be_used,
        ),
        keeper=_keeper(subject, first, now),
        fate=Fate.LAST_SEEN if look.is_last else Fate.ALIVE,
        setting=look.setting,
        bound=subject.bound,
        is_bounded_in_source=usage.is_bounded,
        is_added_to_in_source=is_added_to,
        has_dropped_items=has_shrunk or (is_watched and usage.has(Way.EMPTIED)),
    )


def _keeper(subject: HostSubject, first: HostAmount, now: HostAmount) -> Keeper:
    if subject.holder.cause == Cause.MAPPED_FILES:
        return Keeper.MAPPED_FILE
    if 2 * (first.untouched - now.untouched) > now.bytes - first.bytes:
        return Keeper.MADE_IN_ADVANCE
    is_librarys = subject.is_local and subject.root_author != Author.USER and not subject.kept
    is_building = subject.path.hops[:1] == (TEMPORARY,) and not subject.kept
    if subject.path.root.anchorage == Anchorage.NAME and (is_librarys or is_building):
        return Keeper.LIBRARY_CALL
    return Keeper.PROGRAM


def native_track(ledgers: list[HostLedger], look: Look, clock: int) -> Track | None:
    """What no other cause explains, less what came with imports or in the first steps."""
    if ledgers[-1].step and look.setting == Setting.WATCHED:
        ledgers = [each for each in ledgers if each.step >= WARM_UP_STEPS]
    readings = [Reading(each.time, each.step, 0, 0) for each in ledgers[:1]]
    for before, now in pairwise(ledgers):
        gain = causes.native_bytes(now.figures) - causes.native_bytes(before.figures)
        has_compiled = now.figures.compiled_graphs > before.figures.compiled_graphs
        has_imported = now.figures.modules != before.figures.modules and not has_compiled
        size = max(readings[-1].cost + (min(gain, 0) if has_imported else gain), 0)
        readings.append(Reading(now.time, now.step, size, size))
    if not readings or readings[-1].cost < LARGE_BYTES:
        return None
    caches = causes.known_caches(ledgers[0].figures, ledgers[-1].figures)
    keeper = Keeper.NATIVE_CACHE if caches else Keeper.NATIVE
    evidence = Evidence(tuple(readings), keeper=keeper, setting=look.setting)
    finding = native_finding(readings[-1].cost, judge(evidence), caches)
    return _track(NATIVE_PATH, 0, evidence, finding, clock)


def _track(
    path: Path, address: int, evidence: Evidence, finding: FindingRecord, clock: int
) -> Track:
    *earlier, now = evidence.readings
    smaller = [each for each in earlier if 16 * each.cost <= 15 * now.cost]
    before = smaller[-1] if smaller else earlier[0]
    gain = max(now.bytes - before.bytes, 0)
    finding.bytes_per_second = gain / max(now.time - before.time, 1e-3)
    if now.step > before.step:
        finding.bytes_per_step = gain / (now.step - before.step)
    takes_memory = evidence.keeper != Keeper.MAPPED_FILE
    return Track(
        *([path], frozenset([address] * bool(address)), evidence, finding, finding.explanation),
        is_explained_as_leak=finding.status == Status.LEAK,
        clock=clock,
        device=HOST,
        cost_per_second=finding.bytes_per_second * takes_memory,
    )

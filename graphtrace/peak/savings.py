"""Chooses the fewest edits that give the lowest peak."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from graphtrace.model.authors import Author
from graphtrace.model.peak import Change, Saving
from graphtrace.model.places import Frame
from graphtrace.peak.blocks import Cause
from graphtrace.peak.outlook import Moment
from graphtrace.snapshots.sites import Sites
from graphtrace.source import patch
from graphtrace.source.edits import ClearSooner, Drop, NoGrad, statements_for
from graphtrace.source.program import Program
from graphtrace.source.sources import Sources

Edit = Drop | ClearSooner | NoGrad
SMALLEST_SAVING, SMALLEST_EDIT = 0.01, 0.002  # of the peak
# Without gradients these take a fused path, whose results differ a little.
HAVE_FAST_PATHS = ("MultiheadAttention.forward", "TransformerEncoder")


@dataclass
class Plan:
    savings: list[Saving]
    patch: str
    peak_bytes: int


class UnusedGraphs:
    """The code that could run under no_grad, given all that the run did."""

    def __init__(
        self, sites: Sites, program: Program, needed: Collection[Cause], ran_backward: bool
    ) -> None:
        self._sites, self._program, self._ran_backward = sites, program, ran_backward
        self._is_unknown = -1 in needed  # a node too old to have a line
        self._needed: dict[str, set[int]] = defaultdict(set)
        for site in (each for each in needed if isinstance(each, int)):
            for frame in self._users(site):
                self._needed[frame.file].add(frame.line)

    def _users(self, site: int) -> list[Frame]:
        return [each for each in self._sites.stack(site) if each.author == Author.USER]

    def edit_for(self, site: int) -> NoGrad | None:
        stack = self._sites.stack(site)
        if self._is_unknown or any(name in f.function for f in stack for name in HAVE_FAST_PATHS):
            return None
        for frame in self._users(site):
            source = self._program[frame.file].autograd
            if source.has_backward and not self._ran_backward:
                return None  # another run of it may train
            for edit in source.no_grad_around(frame.function, frame.line):
                if not any(edit.line <= n <= edit.last_line for n in self._needed[frame.file]):
                    return edit
        return None


class Planner:
    def __init__(
        self, moments: list[Moment], needed: Collection[Cause], graphs: UnusedGraphs | None
    ) -> None:
        self._moments = moments
        self._causes: dict[Edit, set[Cause]] = defaultdict(set)
        self._most = Counter[Edit]()  # that each helps to free at one moment
        causes = {c for each in moments for ways in each.freeable for way in ways for c in way}
        edits: dict[Cause, Edit] = {}
        for cause in causes.difference(needed):
            edit = graphs and graphs.edit_for(cause) if isinstance(cause, int) else cause
            if edit:
                edits[cause] = edit
                self._causes[edit].add(cause)
        for moment in moments:
            sizes = Counter[Edit]()
            for ways, size in moment.freeable.items():
                sizes.update({edits[c]: size for way in ways for c in way if c in edits})
            self._most |= sizes

    def _peak(self, edits: Collection[Edit]) -> int:
        causes = set[Cause]().union(*(self._causes[each] for each in edits))
        return max((each.live_under(causes) for each in self._moments), default=0)

    def plan(self, sources: Sources, folder: Path) -> Plan:
        peak = self._peak([])
        edits = [each for each in self._causes if patch.is_within(each.file, folder)]
        lowest = self._peak(edits)
        if peak - lowest < SMALLEST_SAVING * peak:
            return Plan([], "", peak)
        self._moments = [each for each in self._moments if each.live >= lowest]
        allowed = lowest + SMALLEST_EDIT * lowest
        for edit in sorted(edits, key=self._reluctance):
            if self._peak([each for each in edits if each != edit]) <= allowed:
                edits.remove(edit)
        savings = self._savings(edits, sources)
        return Plan(savings, patch.unified_diff(edits, folder), self._peak(edits))

    def _reluctance(self, edit: Edit) -> tuple[object, ...]:
        """Of two edits that do the same, the one that sorts first is left out."""
        is_small = 100 * self._most[edit] < self._moments[0].live
        kind = 1 + edit.is_bound if isinstance(edit, Drop) else 0
        return not is_small, kind, self._most[edit], repr(edit)

    def _savings(self, edits: list[Edit], sources: Sources) -> list[Saving]:
        """Largest first, each with the peak after it and those above it."""
        groups: dict[object, list[Edit]] = defaultdict(list)
        for edit in sorted(edits, key=repr):
            groups[(edit.file, edit.gap) if isinstance(edit, Drop) else edit].append(edit)
        left, made, found = list(groups.values()), list[Edit](), []
        while left:
            group = min(left, key=lambda each: (self._peak(made + each), -self._most[each[0]]))
            left.remove(group)
            before = self._peak(made)
            made += group
            file, after = group[0].file, self._peak(made)
            kind, line, message = _described(group)
            code = sources.line(file, line)
            found.append(Saving(file, line, code, kind, before - after, after, message, 1, True))
        return found


def _described(group: list[Edit]) -> tuple[Change, int, str]:
    match group[0]:
        case ClearSooner(_, gap, line):
            where = f"{'after' if gap.is_after else 'before'} line {gap.line}"
            message = f"The last step's gradients stay until this line. Move it to just {where}."
            return Change.GRADIENTS, line, message
        case NoGrad(_, line, _, function):
            how = f"Decorate `{function}` with @" if function else "Run this under "
            return Change.NO_GRAD, line, f"No backward pass uses its graphs. {how}torch.no_grad()."
        case Drop(_, gap):
            drops = [each for each in group if isinstance(each, Drop)]
            names = " and ".join(f"`{each.name}`" for each in drops)
            value = "values of {} are" if len(drops) > 1 else "value of {} is"
            where = "after" if gap.is_after else "before"
            message = f"The {value.format(names)} never read again. Just {where} this line, write "
            return Change.DEAD, gap.line, message + f"`{'; '.join(statements_for(drops))}`."

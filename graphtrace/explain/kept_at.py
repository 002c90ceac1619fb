"""The statement that stores a holder's reference, from the source. It is never a guess."""

import re
from typing import NamedTuple

from graphtrace.advice.reference import Reference
from graphtrace.model.authors import Author
from graphtrace.model.places import Frame
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.sites import own_frame
from graphtrace.source.statements import DEFAULTS, IN_PLACE, MADE_BY, Store
from graphtrace.source.uses import Use

MOST_FILES = 400


class Kept(NamedTuple):
    file: str
    store: Store


def user_files(heap: Heap, executed: set[Frame]) -> list[str]:
    seen = [frame.file for frame in sorted(executed) if frame.author == Author.USER]
    return list(dict.fromkeys([*seen, *heap.moment.files.values()]))[:MOST_FILES]


def find_maker(heap: Heap, types: list[str], executed: set[Frame]) -> Kept | None:
    """The one statement that assigns a new object of the first of these types that has any."""
    for name in types:
        found = [
            Kept(file, store)
            for file in user_files(heap, executed)
            for store in heap.sources.stores_to(file, MADE_BY + name)
        ]
        if found:
            return found[0] if len(found) == 1 else None
    return None


def find_call(heap: Heap, functions: tuple[str, ...]) -> Kept | None:
    """The one statement that calls any of these."""
    found = [
        Kept(file, store)
        for file in user_files(heap, set())
        for name in functions
        for store in heap.sources.stores_to(file, name)
        if store.how == "call"
    ]
    return found[0] if len(found) == 1 else None


def uses_of(heap: Heap, reference: Reference, kept: Kept | None, executed: set[Frame]) -> list[Use]:
    """What the user's source does with the reference's container."""
    scope = _scope(reference) if reference.is_variable else "."
    scope = kept.store.scope if kept else scope
    files = [kept.file] if kept and scope != "." else user_files(heap, executed)
    keys = [each for each in reference.subscripts if each != "*"]
    return [
        use
        for file in (files if reference.name else [])
        for use in heap.sources.uses_of(file, reference.name)
        if use.scope == scope and all(a == b for a, b in zip(use.subscripts, keys, strict=False))
    ]


def find_store(
    heap: Heap,
    reference: Reference,
    piles: bool,
    has_graph: bool,
    made_at: tuple[Frame, ...],
    executed: set[Frame],
) -> Kept | None:
    """`made_at` is the stack of the held tensor's own node; `executed` are frames that have run."""
    if not reference.name:
        return None
    files = user_files(heap, executed)
    running = {(frame.file, frame.function) for frame in executed}
    found = [
        (file, store)
        for file in files
        for store in heap.sources.stores_to(file, reference.name)
        if _writes(store, reference, piles)
        and not (store.is_empty or has_graph and store.is_graphless)
        and _in_scope(heap, file, store, reference, (file, store.function) in running)
    ]
    if not found and has_graph and not piles and (frame := own_frame(made_at)):
        # An in-place op through another name, on the very line that made the tensor's node.
        updates = heap.sources.stores_to(frame.file, IN_PLACE) if frame.file in files else []
        found = [(frame.file, s) for s in updates if s.line <= frame.line <= s.last_line]
    # The strongest evidence first: the very line that made the node, a direct name, code that ran.
    tests = [
        lambda file, s: any(f.file == file and s.line <= f.line <= s.last_line for f in made_at),
        lambda file, s: not s.is_parameter or s.scope == _scope(reference),
        lambda file, s: s.reads_itself or s.how != "assign" or bool(s.subscripts),
        lambda file, s: (file, s.function) in running,
    ]
    for test in tests:
        found = [each for each in found if test(*each)] or found
    return Kept(*found[0]) if len({(file, store.line) for file, store in found}) == 1 else None


def _writes(store: Store, reference: Reference, piles: bool) -> bool:
    mine, theirs = store.subscripts, reference.subscripts
    if reference.owner_type == "_lru_cache_wrapper" or store.how == "call":
        return reference.owner_type == "_lru_cache_wrapper" and store.how == "call" and not mine
    if any(a != b and "*" not in (a, b) for a, b in zip(mine, theirs, strict=False)):
        return False
    if piles:
        if "*" in reference.name and not theirs:
            return not mine
        rebuilds = len(mine) == len(theirs) - 1 and (store.reads_itself or store.how == "update")
        return rebuilds or (len(mine) == len(theirs) and store.how != "update")
    return store.how != "add" or len(mine) <= len(theirs)


def _scope(reference: Reference) -> str:
    """ "main()" for the root "train.main()"; a class's name stays, and the module's goes."""
    function = re.search(r"((?:[A-Z]\w*\.)*[^.]+\(\).*)", reference.path.root.name)
    return function[1] if function else ""


def _in_scope(heap: Heap, file: str, store: Store, reference: Reference, has_run: bool) -> bool:
    if store.how == "call":
        return True
    if reference.name == DEFAULTS:
        return store.target.split(".")[0] in (hop.label for hop in reference.path.hops)
    if not reference.is_variable:
        is_other_class = bool(store.classes) and reference.owner_type not in store.classes
        is_other_class &= "Script" not in reference.owner_type  # which hides the class that it had
        return store.scope == "." and (not is_other_class or has_run and store.how == "register")
    module = reference.path.root.name.removesuffix(f".{_scope(reference)}")
    if store.scope == ".":  # module.name, from another file
        return not _scope(reference) and store.target.split(".")[-2] == module.rpartition(".")[2]
    if store.is_parameter and (store.subscripts or store.how == "update"):
        return True
    is_mutation = bool(store.subscripts) and not store.scope  # of a name imported from there
    in_module = heap.moment.files.get(module, file) == file
    # A closure two functions deep knows only the inner one's name.
    is_outer = bool(store.scope) and _scope(reference).startswith(store.scope) and reference.is_cell
    return (store.scope == _scope(reference) or is_outer) and (in_module or is_mutation and has_run)

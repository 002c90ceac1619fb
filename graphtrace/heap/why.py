"""Every reference that has to go for one object, or a whole model, to be freed."""

import numpy as np

from graphtrace.heap import freeing, graph
from graphtrace.heap.holdings import Holding, add_breakers
from graphtrace.heap.paths import Paths
from graphtrace.heap.patterns import Patterns
from graphtrace.heap.tree import Entry
from graphtrace.model.authors import Author
from graphtrace.model.paths import Link
from graphtrace.snapshots.schema import Array, Flag, Kind


def with_parts(paths: Paths, subject: int) -> Array:
    """The subject first. A module's submodules, weights and buffers can each outlive it."""
    tree, vertices = paths.tree, paths.heap.vertices
    if not vertices.flags[subject] & Flag.MODULE:
        return np.array([subject])
    is_tensor = graph.padded(vertices.kind == Kind.TENSOR, False)
    is_member = is_tensor | graph.padded(paths.heap.has(Flag.MODULE), False)
    is_attribute = np.isin(tree.link, (Link.ATTRIBUTE, Link.INDEX, Link.KEY))
    leads_to_part = paths.is_silent | (is_attribute & is_member[tree.target])
    leads_to_part = np.where(is_tensor[tree.source], tree.link == Link.DATA, leads_to_part)
    is_part = graph.reachable(
        tree.top, tree.source[leads_to_part], tree.target[leads_to_part], np.array([subject])
    )
    is_part[subject] = False
    return np.append(subject, np.flatnonzero(is_part))


def holding_of(patterns: Patterns, subjects: Array) -> Holding:
    """The last named references on every way to any of these vertices."""
    paths, tree, heap = patterns.paths, patterns.tree, patterns.heap
    subject = int(subjects[0])
    is_ours = (heap.vertices.kind == Kind.FRAME) & (heap.vertices.author == Author.OURSELVES)
    from_us = graph.padded(is_ours, False)[tree.source]
    is_garbage = graph.padded(tree.is_garbage & ~tree.is_garbage[subject], False)
    counts = ~is_garbage[tree.source] & ~from_us & ~tree.is_passing
    is_named = _named_edges(patterns, subjects)

    unnamed = counts & ~is_named
    inside = graph.reachable(len(heap), tree.target[unnamed], tree.source[unnamed], subjects)
    edges = np.flatnonzero(
        counts & is_named & inside[tree.target] & ~graph.padded(inside, False)[tree.source]
    )
    if not len(edges):  # only the call to why() holds it
        edges = tree.parent_edge[subject : subject + 1]
    lengths = tree.distance[tree.target[edges]] + tree.distance[tree.source[edges]]
    edges = edges[np.lexsort((lengths, tree.target[edges] != subject))]
    ids = patterns.of_edges(edges)
    groups = graph.Groups(ids, len(patterns.all))
    order = list(dict.fromkeys(ids.tolist()))
    holding = Holding(
        list(dict.fromkeys(str(paths.path(edges[groups.of([at])])) for at in order)),
        edges[ids == ids[0]],
        patterns.all[order[0]].path,
        edges[:0],
        edges[:0],
        subject=subject,
    )
    if tree.entry_of(int(edges[0])) not in (Entry.STUCK_CYCLE, Entry.GARBAGE):
        inner = np.flatnonzero(inside[heap.edges.source] & inside[heap.edges.target])
        holding.vertices = np.flatnonzero(inside)
        add_breakers(paths, holding, freeing.cycles(heap, inner)[2])
    ours = np.flatnonzero(from_us & (tree.target == subject))
    holding.vertices = holding.freed = tree.freed(
        np.concatenate([ours, *map(paths.resolve, holding.paths)])
    )
    holding.exact = heap.moment.settled and not heap.vertices.unseen[inside].any()
    return holding


def _named_edges(patterns: Patterns, subjects: Array) -> Array:
    """A mask of the references that a person can drop."""
    tree, heap = patterns.tree, patterns.heap
    is_whole = np.zeros(len(heap), bool)
    is_whole[subjects] = True
    if len(subjects) > 1:  # nobody takes a model's weights out of an optimizer one by one
        is_whole |= heap.has(Flag.OPTIMIZER)
    is_torchs = np.isin(heap.vertices.kind, (Kind.NODE, Kind.STORAGE, Kind.BLOCK))
    # The whole program can be reached through an object's class, and is no part of that object.
    is_class = tree.label[tree.parent_edge[:-1]] == heap.string_id("__class__")
    is_class &= tree.link[tree.parent_edge[:-1]] == Link.ATTRIBUTE
    is_shared = is_class | (heap.vertices.kind == Kind.NAMESPACE)
    nearest = graph.nearest_marked(tree.parent, graph.padded(is_whole | is_shared, False))
    is_inside = graph.padded(is_whole, False)[nearest] | graph.padded(is_torchs, False)
    has_name = ~is_inside & (patterns.of_vertex >= 0)
    is_written = (tree.link < Link.GRAD_FN) | (tree.link == Link.ENTRY)
    return np.asarray(has_name[tree.source] & ~patterns.paths.is_silent & is_written)

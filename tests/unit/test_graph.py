"""The graph routines against brute force."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from graphtrace.heap import graph

SIZE = 12
vertices = st.integers(0, SIZE - 1)
edge_lists = st.lists(st.tuples(vertices, vertices), max_size=30)


def columns(edges):
    return np.array(edges, np.int32).reshape(-1, 2).T


def closure(edges, starts):
    found = set(starts)
    for _ in range(SIZE):
        found |= {target for source, target in edges if source in found}
    return found


@given(edge_lists, st.lists(vertices, max_size=3))
def test_reachable(edges, starts):
    mask = graph.reachable(SIZE, *columns(edges), np.array(starts, np.int32))
    assert set(np.flatnonzero(mask)) == closure(edges, starts)


@given(edge_lists)
def test_union_downstream(edges):
    sets = graph.union_downstream(SIZE, *columns(edges), [1 << at for at in range(SIZE)])
    assert sets == [
        sum(1 << start for start in range(SIZE) if at in closure(edges, [start]))
        for at in range(SIZE)
    ]


@given(st.tuples(*(st.integers(0, max(at - 1, 0)) for at in range(SIZE))), st.sets(vertices))
def test_nearest_marked(parent, marked):
    def climb(at):
        return at if at in marked or not at else climb(parent[at])

    found = graph.nearest_marked(np.array(parent), np.isin(range(SIZE), list(marked)))
    assert found.tolist() == list(map(climb, range(SIZE)))

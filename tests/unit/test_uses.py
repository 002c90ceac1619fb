"""What the source says is done with a container."""

import ast

import pytest

from graphtrace.source.uses import Way, find_uses

LOOP = "kept = []\nfor x in data:\n    kept.append(x)\n"


@pytest.mark.parametrize(
    ("code", "ways"),
    [
        ("print(len(kept))", []),
        ("print(sum(x.numel() for x in kept))", []),
        ("torch.cat(kept)", [Way.WHOLE]),
        ("report(kept)", [Way.PASSED]),
        ("    report(kept)", []),
        ("    random.sample(kept, 8)", [Way.SAMPLED]),
        ("    kept[i]", [Way.INDEXED]),
        ("    kept[-10:]", [Way.RECENT]),
        ("    if len(kept) > limit: kept.pop(0)", [Way.BOUNDED, Way.EMPTIED]),
        ("    if x in kept: pass", [Way.LOOKED_UP]),
        ("del kept", [Way.DELETED]),
        ("    del kept[0]", [Way.DELETED]),
        ("del other[kept]", []),
    ],
)
def test_ways(code, ways):
    assert sorted(use.way for use in find_uses(ast.parse(LOOP + code), "kept")) == ways


@pytest.mark.parametrize(("end", "feeds"), [("", True), (".detach()", False)])
def test_whether_it_feeds_backward(end, feeds):
    (use,) = find_uses(ast.parse(f"{LOOP}loss = torch.stack(kept){end}\nloss.backward()"), "kept")
    assert use.feeds_backward == feeds

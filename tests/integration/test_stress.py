"""Observing changes nothing, however awkward the moment or the objects."""

import collections
import gc
import queue
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphtrace
from tests.support.helpers import MIB, isolated, live_bytes

pytestmark = pytest.mark.stress
calls = []


def hostile(base, *arguments):
    def refuse(name):
        def method(*_, **__):
            calls.append(f"{base.__name__}.{name}")
            raise AssertionError(name)

        return method

    kind = type("Hostile", (base,), {})
    made = kind(*arguments)
    names = [
        "repr",
        "str",
        "eq",
        "hash",
        "getattr",
        "getattribute",
        "len",
        "iter",
        "bool",
        "getitem",
        "dir",
        "sizeof",
    ]
    return made, lambda: [
        *(setattr(kind, f"__{name}__", refuse(name)) for name in names),
        setattr(kind, "__torch_function__", classmethod(refuse("torch_function"))),
    ]


@isolated
def test_no_code_of_the_users_runs(tmp_path):
    def data():
        return torch.ones(MIB // 4)

    pairs = [
        hostile(dict, {"a": data()}),
        hostile(list, [data()]),
        hostile(collections.deque, [data()], 5),
        hostile(torch.Tensor, data()),
        *(hostile(base) for base in (object, nn.Module, queue.Queue, Exception)),
        hostile(types.ModuleType, "hostile"),
        hostile(np.ndarray, (3,)),
        hostile(str, "key"),
    ]
    for made, _ in pairs[4:]:
        made.kept = data()
    keyed = {pairs[-1][0]: data(), pairs[4][0]: data()}
    sys.modules["hostile"] = pairs[8][0]
    for _, arm in pairs:
        arm()
    with graphtrace.trace(deep=True):
        snapshot = graphtrace.snapshot()
        graphtrace.tag(pairs[3][0])
        for made, _ in pairs:
            str(snapshot.why(made))
        snapshot.save(tmp_path / "file")
        snapshot.report().to_html()
    assert calls == []
    assert sum(each.bytes for each in snapshot.allocations) >= (len(pairs) + len(keyed)) * MIB


@isolated
def test_no_unpack_hook_checkpoint_or_collection_runs():
    x = torch.ones(8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], calls.append):
        packed = x.sin()
    again = checkpoint(lambda t: calls.append("forward") or t.sin().sin(), x, use_reentrant=False)
    stale = (base := x * 2)[:2]
    base.mul_(2)
    gc.disable()
    gc.callbacks.append(lambda *_: calls.append("collection"))
    sequence = torch.autograd._get_sequence_nr()
    snapshot = graphtrace.snapshot()
    assert snapshot.saved and str(snapshot) and snapshot.why(stale)
    assert (calls, torch.autograd._get_sequence_nr()) == (["forward"], sequence)
    assert packed.grad_fn and again.grad_fn


@isolated
def test_lifetimes_do_not_change():
    gc.disable()
    with graphtrace.trace(deep=True):
        model = nn.Linear(4, 4)
        output = model(torch.ones(4))
        snapshot = graphtrace.snapshot()
        results = [str(snapshot), snapshot.why(output), snapshot.why(model), graphtrace.tag(output)]
        references = [weakref.ref(each) for each in (model, model.weight, output)]
        del model, output
        assert [each() for each in references] == [None] * 3 and all(results)


@isolated
def test_a_chain_of_a_million_nodes_is_freed_afterwards():
    total = torch.ones((), requires_grad=True)
    with graphtrace.trace():
        before = live_bytes()
        for _ in range(1_000_000):
            total = total.neg()
        holder = graphtrace.snapshot().holders[0]
        assert (holder.nodes, holder.kind) == (1_000_001, "graph") and len(holder.chain) < 9
        del total
        assert live_bytes() == before


@pytest.mark.parametrize("where", ["tensor", "node", "forward", "unpack", "function", "finalizer"])
@isolated
def test_a_snapshot_from_inside(where):
    def look(*_):
        calls.append(str(graphtrace.snapshot()))

    class Looks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * 2)
        backward = staticmethod(
            lambda ctx, gradient: where == "function" and look() or gradient * 2
        )

    def unpack(tensor):  # runs under the node's mutex
        return where == "unpack" and look() or tensor

    x, layer = torch.zeros(4, requires_grad=True), nn.Identity()
    with graphtrace.trace(deep=True):
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
            y = x.sin()
        hooks = {
            "tensor": y.register_hook,
            "node": y.grad_fn.register_hook,
            "forward": layer.register_forward_hook,
        }
        hooks.get(where, id)(look)
        z = Looks.apply(layer(y))
        if where == "finalizer":
            weakref.finalize(z, look)
        z.sum().backward()
        del z
    assert len(calls) == 1 and x.grad.tolist() == [2] * 4


class Square(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, spare: ctx.save_for_backward(x * 2, spare * 2) or x * x)
    backward = staticmethod(lambda ctx, gradient: (gradient * ctx.saved_tensors[0], None))


@pytest.mark.slow
@isolated
def test_snapshots_while_four_threads_train():
    def train(steps, results):
        torch.set_num_threads(1)
        model = nn.Sequential(*(nn.Linear(48, 48) for _ in range(8)))
        for weight in model.parameters():
            nn.init.constant_(weight, 0.01)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in steps:
            optimizer.zero_grad()
            loss = checkpoint(model, torch.ones(32, 48), use_reentrant=False)
            (loss := Square.apply(loss, loss + 1).mean()).backward()
            optimizer.step()
            results.append(loss.item())

    done, results, expected = threading.Event(), [[] for _ in range(4)], []
    threads = [
        threading.Thread(target=train, args=(iter(done.is_set, True), each)) for each in results
    ]
    with graphtrace.trace():
        [thread.start() for thread in threads]
        while len(calls) < 20 or not all(results):
            with graphtrace.trace(deep=True):
                calls.append(str(graphtrace.snapshot()))
        done.set()
        [thread.join() for thread in threads]
    train(range(max(map(len, results))), expected)
    assert all(each and each == expected[: len(each)] for each in results)

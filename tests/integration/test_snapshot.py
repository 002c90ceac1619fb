import collections
import contextvars
import functools
import gc
import queue
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphtrace
from tests.support.helpers import KIB, MIB, collect, isolated, live_bytes, next_line


def big():
    return torch.ones(MIB // 4)


def holder_in(prefix="app."):
    return next(each for each in graphtrace.snapshot().holders if each.paths[0].startswith(prefix))


def test_holders_without_tracing(app):
    app.batches = [big() for _ in range(3)]
    holder = holder_in()
    assert (holder.paths, holder.kind, holder.bytes, holder.origins) == (
        ["app.batches[*]"],
        "tensor",
        3 * MIB,
        [],
    )
    assert holder["bytes_by_device"] == {"cpu": 3 * MIB}


def test_graphs_saved_and_allocations(app):
    with graphtrace.trace():
        app.layer = nn.Linear(8, 16)
        app.total = 0
        for _ in range(3):
            line = next_line()
            app.total = app.total + app.layer(torch.ones(4, 8)).tanh().sum()
            graphtrace.step()
        app.other = app.layer(torch.ones(4, 8)).sum()
    snapshot = graphtrace.snapshot()
    total, other = [each for each in snapshot.graphs if each.holders[0].startswith("app.")]
    assert (total.holders, total.nodes, total.saved_bytes, total.steps) == (
        ["app.total"],
        15,
        3 * (128 + 256),
        3,
    )
    assert (other.holders, other.nodes) == (["app.other"], 3)

    saved = [each for each in snapshot.saved if each.graph == total.id]
    assert {(s.node, s.field, s.shape, s.dtype, s.bytes, s.tag.line, *s.paths) for s in saved} == {
        ("TanhBackward0", "result", (4, 16), "float32", 256, line, "app.total"),
        ("AddmmBackward0", "mat1", (4, 8), "float32", 128, line, "app.total"),
    }
    assert (
        sum(each.bytes for each in snapshot.allocations if each.graph == total.id)
        == total.saved_bytes + 4
    )
    assert snapshot.saved.to_pandas().query(f"graph == {total.id}")["line"].tolist() == [line] * 6


def test_freed_by_takes_any_path(app):
    app.model = nn.Sequential(nn.Linear(256, 256, bias=False))
    app.model[0].weight.grad = torch.ones(256, 256)
    app.log = {"a key": [big(), big()]}
    app.alias = app.log["a key"][0]
    snapshot = graphtrace.snapshot()
    assert snapshot.freed_by("app.model[0].weight.grad") == 256 * KIB
    assert snapshot.freed_by("app.model") == 512 * KIB
    assert (
        snapshot.freed_by("app.alias")
        == snapshot.freed_by("app.log['a key'][0]")
        == snapshot.freed_by()
        == 0
    )
    assert snapshot.freed_by('app.log["a key"][*]') == snapshot.freed_by("app.log") == MIB
    assert snapshot.freed_by("app.log", "app.alias") == 2 * MIB
    for path in ("app.logs", "app.log[9]", "app", "", "nothing.at.all"):
        with pytest.raises(graphtrace.UnknownPathError):
            snapshot.freed_by(path)


def test_co_owners_are_one_finding_and_separate_holders_two(app):
    app.first = [big() for _ in range(3)]
    app.second = list(app.first)
    app.apart = [big(), big()]
    found = [
        (sorted(h.paths), h.bytes) for h in graphtrace.snapshot().holders if "app." in h.paths[0]
    ]
    assert found == [(["app.first[*]", "app.second[*]"], 3 * MIB), (["app.apart[*]"], 2 * MIB)]


def test_the_state_that_carries_comes_before_its_co_owner(app):
    cell, app.hidden = nn.Linear(64, 64), torch.ones(64, 64)
    for _ in range(8):
        app.hidden = cell(app.hidden).tanh()
        app.a_loss = app.hidden.sum()
    assert holder_in().paths == ["app.hidden", "app.a_loss"]


def test_a_models_own_names_come_before_the_optimizers(app):
    app.a_optimizer = torch.optim.SGD(
        (model := nn.Sequential(nn.Sequential(nn.Linear(512, 512)))).parameters()
    )
    app.model = model
    del model
    assert holder_in().paths == ["app.model", "app.a_optimizer.param_groups[0]['params'][*]"]
    assert graphtrace.snapshot().why(app.model[0][0].weight).paths[0] == "app.model[0][0].weight"


def test_why(app):
    app.losses = [nn.Linear(2, 2)(x := torch.ones(64, 2)).sum()]
    saved = weakref.ref(x)
    del x
    app.registry = {"plain": Slotted(None)}
    snapshot = graphtrace.snapshot()
    answer = snapshot.why(saved())
    assert answer.paths == ["app.losses[0]"]
    assert "AddmmBackward0 saved mat1" in str(answer)
    answer = snapshot.why(app.registry["plain"])
    assert (answer.paths, answer.exact) == (["app.registry['plain']"], True)
    with pytest.raises(TypeError, match="of type int"):
        snapshot.why(10**30)


def test_diff(app):
    app.constant, app.growing = big(), [big()]
    earlier = graphtrace.snapshot()
    app.growing += [big(), big()]
    (grown,) = graphtrace.snapshot().diff(earlier).leaks
    assert (grown.paths, grown.bytes, grown.bytes_per_step) == (["app.growing[*]"], 3 * MIB, None)
    assert grown.bytes_per_second > 0


class Slotted:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


def with_default(tensor):
    return lambda x=tensor: x


def queued(tensor, kind):
    made = kind()
    made.put(tensor)
    return made


def in_context(tensor):
    context = contextvars.Context()
    context.run(contextvars.ContextVar("state").set, tensor)
    return context


async def coroutine(tensor):
    pass


PYTHON_HOLDERS = {
    "app.x.__defaults__[0]": with_default,
    "app.x.args[0]": lambda tensor: functools.partial(print, tensor),
    "app.x.keywords['end']": lambda tensor: functools.partial(print, end=tensor),
    "app.x.queue[0]": lambda tensor: queued(tensor, queue.Queue),
    "app.x.keys()": lambda tensor: {tensor: 1},
    "app.x[*]": lambda tensor: frozenset([tensor]),
    "app.x.item": Slotted,
    "app.x.state": lambda tensor: types.SimpleNamespace(state=tensor),
    "app.x.reward": collections.namedtuple("Transition", "reward"),
    "app.x.shared": lambda tensor: type("Class", (), {"shared": tensor}),
    "app.x.__self__.item": lambda tensor: Slotted(tensor).__init__,
    "app.x.tensor": coroutine,
    "app.x.base": lambda tensor: tensor.numpy(),
    "app.x['ünï‑code 🔥']": lambda tensor: collections.OrderedDict({"ünï‑code 🔥": tensor}),
}


@pytest.mark.filterwarnings("ignore:coroutine")
@pytest.mark.parametrize("path", PYTHON_HOLDERS)
def test_python_holders(app, path):
    app.x = PYTHON_HOLDERS[path](big())
    holder = holder_in()
    assert (holder.paths, holder.bytes, holder.exact) == ([path], MIB, True)


@pytest.mark.parametrize(
    "make", [in_context, lambda t: queued(t, queue.SimpleQueue), lambda t: iter([t])]
)
def test_containers_with_no_names_inside(app, make):
    app.x = make(big())
    assert holder_in().bytes == MIB


def test_a_local_and_a_closure_variable():
    plain, shared = big(), big()
    paths = [path for holder in graphtrace.snapshot().holders for path in holder.paths]
    assert {
        f"{__name__}.test_a_local_and_a_closure_variable().{name}" for name in ("plain", "shared")
    } <= {*paths}
    assert plain.shape == (lambda: shared)().shape


def leaf():
    return big().requires_grad_()


def scripted_graph():
    function = torch.jit.CompilationUnit("def f(x):\n  return (x.sin() * x.cos()).tanh().sum()\n").f
    return [function(leaf()) for _ in range(4)][-1]


def dual():
    torch.autograd.forward_ad.enter_dual_level()
    return torch.autograd.forward_ad.make_dual(big(), big())


def escaped_from(transform):
    kept = []
    transform(lambda x: kept.append(x.sin()) or x.sum())(big().view(2, -1))
    return kept


def offloaded():
    with torch.autograd.graph.save_on_cpu():
        return leaf().cos().sin().sum()


def hooked_module():
    module = nn.Linear(512, 512)
    module.register_full_backward_hook(lambda *_, kept=big(): None)  # noqa: B008
    return module(torch.ones(512, 512, requires_grad=True)).sum()


def subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(big(), big()).requires_grad_().exp().sum()


THROUGH_CPP = {
    "reentrant checkpoint": lambda: checkpoint(torch.exp, leaf().sin(), use_reentrant=True).sum(),
    "checkpoint": lambda: checkpoint(torch.exp, leaf().sin(), use_reentrant=False).sum(),
    "save_on_cpu": offloaded,
    "module hook": hooked_module,
    "inductor": lambda: torch.compile(lambda x: (x @ x).sin().sum())(leaf().view(512, 512)),
    "torchscript": scripted_graph,
    "vjp": lambda: torch.func.vjp(lambda x: x.exp().sin().sum(), big())[1],
    "escaped from grad": lambda: escaped_from(torch.func.grad),
    "escaped from vmap": lambda: escaped_from(torch.func.vmap),
    "forward mode": dual,
    "sparse coo": lambda: big().to_sparse(),
    "sparse csr": lambda: big().view(512, 512).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([big(), big()[:9]]),
    "jagged": lambda: torch.nested.nested_tensor([big(), big()[:9]], layout=torch.jagged),
    "subclass": subclass,
    "index list": lambda: leaf()[torch.arange(MIB // 4)].sum(),
    "lazy clone": lambda: (lambda x: [x, torch._lazy_clone(x)])(big()),
    "storage slices": lambda: (lambda whole: [whole[:8], whole[8:]])(big().untyped_storage()),
    "complex view": lambda: torch.view_as_complex(leaf().sin().view(-1, 2).clone()),
}


@pytest.mark.parametrize("way", THROUGH_CPP)
@isolated
def test_ways_through_cpp(way):
    app = sys.modules["app"] = types.ModuleType("app")
    with graphtrace.trace():
        app.x = THROUGH_CPP[way]()
        collect()
        snapshot, before = graphtrace.snapshot(), live_bytes()
        del app.x
        collect()
        freed = before - live_bytes()
    assert snapshot.freed_by("app.x") == freed >= MIB
    assert snapshot.holders[0].paths[0].startswith("app.x")


def test_a_dlpack_alias_counts_once_and_makes_a_lower_bound(app):
    app.x = [big()]
    app.x.append(torch.from_dlpack(app.x[0]))
    holder = holder_in()
    assert (holder.bytes + holder.shared_bytes, holder.exact) == (MIB, False)


def test_each_real_buffer_counts_once(app):
    array = np.ones(MIB, np.uint8)
    app.x = [
        torch.from_numpy(array[:8]),
        torch.from_numpy(array[8:99]),
        torch.empty(MIB, device="meta"),
    ]
    with torch._subclasses.FakeTensorMode():
        app.x.append(torch.empty(MIB))
    del array
    assert (holder_in().bytes, holder_in().kind) == (MIB, "view")


@isolated
def test_what_native_code_holds_is_named_and_makes_a_lower_bound():
    app = sys.modules["app"] = types.ModuleType("app")
    with graphtrace.trace():
        app.kept, app.future, app.hidden = (
            [big(), big()],
            torch.futures.Future(),
            torch.futures.Future(),
        )
        app.future.set_result(app.kept[0])
        line = next_line()
        app.hidden.set_result(torch.ones(MIB))
    native, shared = graphtrace.snapshot().holders[:2]
    assert (native.paths, native.bytes) == (
        [f"Tensor from test_snapshot.py:{line} held by native code"],
        4 * MIB,
    )
    assert (shared.bytes, shared.shared_bytes, shared.exact) == (MIB, MIB, False)
    assert "frees at least 1.0 MiB" in str(shared)


@pytest.mark.filterwarnings("ignore:.*create_graph")
def test_paths_include_the_edge_that_breaks_a_surviving_cycle(app):
    with graphtrace.trace():
        app.model = nn.Linear(256, 256)
        app.model(torch.ones(512, 256)).tanh().sum().backward(create_graph=True)
        snapshot, holder, before = graphtrace.snapshot(), holder_in(), live_bytes()
        assert holder.paths == ["app.model.weight.grad", "app.model.bias.grad"]
        assert snapshot.freed_by("app.model") == 0
        app.model.zero_grad()
        assert before - live_bytes() == holder.bytes


@isolated
def test_cycles_say_whether_the_collector_would_free_them():
    gc.disable()
    garbage = Slotted(None)
    garbage.item = [garbage, big()]
    stuck = torch.ones(MIB, requires_grad=True)
    stuck.note = stuck.sin()
    del garbage, stuck
    stuck, garbage = graphtrace.snapshot().holders[:2]
    assert (stuck.kind, garbage.kind) == ("cycle", "cycle")
    assert "never frees it" in stuck.advice and "gc.collect() would free it" in garbage.advice
    collect()
    assert [
        holder.fingerprint for holder in graphtrace.snapshot().holders[:2] if holder.kind == "cycle"
    ] == [stuck.fingerprint]


def test_a_snapshot_inside_a_constructor(app):
    class Looks:
        def __init__(self, now):
            self.holder = now and holder_in()

    def leave_numbers_on_the_stack():
        a = b = c = d = e = f = g = h = i = j = k = m = n = o = p = q = 1 << 40
        return a, b, c, d, e, f, g, h, i, j, k, m, n, o, p, q

    app.x = big()
    for turn in range(50):  # once it is warm, CPython puts a half-made frame under __init__
        (lambda: leave_numbers_on_the_stack())()
        made = Looks(turn == 49)
    assert made.holder.paths == ["app.x"]

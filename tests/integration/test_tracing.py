import copy
import ctypes
import random
import threading
import warnings

import pytest
import torch
from torch import nn

import graphtrace
from benchmarks import workloads
from benchmarks.processes import resident_bytes
from graphtrace import tag
from tests.support.helpers import MIB, isolated, live_bytes, next_line
from tests.support.oracle import assert_ops_match_record_function


@pytest.fixture(params=[False, True], ids=["light", "deep"])
def traced(request):
    with graphtrace.trace(deep=request.param):
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        return self.body(x)


def test_a_forward_allocation(traced):
    net, x = Net(), torch.ones(2, 4)
    graphtrace.step()
    y = net(x)
    found = tag(y)
    assert (found.op, found.file, found.module, found.phase, found.step) == (
        "aten::tanh",
        __file__,
        "body.1",
        "forward",
        1,
    )
    assert found.line == Net.forward.__code__.co_firstlineno + 1
    assert found.node[1] == y.grad_fn._sequence_nr()
    assert tag(y.detach()[1:]) == found


def test_an_op_that_makes_no_node_has_none(traced):
    x, constant = torch.ones(4, requires_grad=True), torch.ones(4)
    x.view(2, 2)
    assert tag(constant * 2).node is None
    assert [tag(each.sin()).node is None for each in (x, constant, x)] == [False, True, False]
    with torch.no_grad():
        assert tag(x * 2).node is None


def test_backward_names_the_forward_line_even_of_a_view(traced):
    x = torch.ones(8, requires_grad=True)
    line = next_line()
    part = x[:2]
    part.sum().backward()
    found = tag(x.grad)
    assert (found.phase, found.line) == ("backward", line)
    assert line + 1 in [frame.line for frame in found.stack]


def test_the_first_optimizer_marks_steps_and_its_phase(traced):
    first, second = (torch.optim.Adam([nn.Parameter(torch.ones(3))]) for _ in range(2))
    (weight,) = first.param_groups[0]["params"]
    losses = []

    def closure():
        losses.append((weight * 2).sum())
        losses[-1].backward()

    for _ in range(3):
        first.step(closure)
        second.step()
    assert tag(first.state[weight]["exp_avg"]).phase == "optimizer"
    assert [(tag(loss).phase, tag(loss).step) for loss in losses] == [
        ("forward", n) for n in range(3)
    ]
    graphtrace.step()
    first.step()
    assert tag(torch.ones(1)).step == 4


def test_nodes_have_their_lines_whether_or_not_their_op_allocates(traced, app):
    weight, app.kept = torch.ones(4, 4, requires_grad=True), []
    for _ in range(5):
        first = next_line()
        y = nn.functional.linear(torch.ones(2, 3, 4), weight)
        y = y[:1]
        app.kept.append(y.sin().add_(1))
    del y
    (holder,) = [each for each in graphtrace.snapshot().holders if each.paths[0] == "app.kept[*]"]
    nodes = {origin["line"] - first: origin["nodes"] for origin in holder.origins}
    assert nodes == {0: 3 * 5, 1: 5, 2: 2 * 5}


def test_deep_copies_and_loaded_tensors(traced, tmp_path):
    torch.save(original := torch.ones(3), tmp_path / "file")
    line = next_line()
    made = [copy.deepcopy(original), torch.load(tmp_path / "file")]
    assert [tag(each).line for each in made] == [line, line]


def test_constructors_that_the_interpreter_has_specialised(traced):
    for _ in range(200):
        line = next_line()
        layer = nn.Embedding(2, 2)
        assert tag(layer.weight).line == line


def test_other_threads(traced):
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(3, requires_grad=True).exp()))
    thread.start()
    thread.join()
    assert tag(made[0]).op == "aten::exp"
    assert tag(made[0]).node[0] != tag(torch.ones(1, requires_grad=True).exp()).node[0]


def test_two_ops_called_from_one_instruction(traced):
    x = torch.ones(3)
    assert [tag(op(x)).op for op in (torch.sin, torch.cos) * 2] == ["aten::sin", "aten::cos"] * 2


def test_the_users_line_under_a_deep_library_stack(traced):
    library = {"torch": torch}
    source = "def down(n): return down(n - 1) if n else torch.ones(1)"
    exec(compile(source, f"{torch.__path__[0]}/library.py", "exec"), library)
    line = next_line()
    assert tag(library["down"](150)).line == line


def test_generated_code_that_reuses_an_address(traced):
    for number in range(200):
        code = compile("\n" * number + "torch.ones(1)", f"<cell {number}>", "eval")
        found = tag(eval(code))
        assert (found.file, found.line) == (f"<cell {number}>", number + 1)


def test_deep_tracing_names_boxed_ops():
    with graphtrace.trace(deep=True), torch.inference_mode():
        assert tag(torch.ops.aten.linear(torch.ones(1, 2), torch.ones(2, 2))).op == "aten::linear"


def test_nesting_and_tags_that_outlive_tracing():
    before = torch.ones(1)
    with graphtrace.trace():
        with graphtrace.trace(deep=True):
            pass
        during = torch.ones(1)
    graphtrace.stop()  # one too many is harmless
    assert [tag(each) is not None for each in (before, during, torch.ones(1))] == [
        False,
        True,
        False,
    ]


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(3))
@isolated
def test_blocks_keep_their_tags_as_thousands_come_and_go_in_any_order(seed):
    chance, kept = random.Random(seed), []
    with graphtrace.trace():
        before = live_bytes()
        for step in range(12):
            sizes = [chance.randrange(1, 99) for _ in range(chance.choice([9, 900, 9000]))]
            kept += [(step, torch.empty(size)) for size in sizes]
            chance.choice([chance.shuffle, list.reverse, list])(kept)
            del kept[int(len(kept) * chance.choice([0.01, 0.5, 1])) :]
            assert live_bytes() - before == sum(tensor.nbytes for _, tensor in kept)
            for born, tensor in chance.sample(kept, min(len(kept), 20)):
                assert tag(tensor).step == born
            tensor = None
            graphtrace.step()


@isolated
def test_a_block_that_was_freed_unseen_goes_when_its_address_is_used_again():
    with graphtrace.trace():
        before, first = live_bytes(), torch.empty(64 * MIB, dtype=torch.uint8)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(first))  # so that torch never frees it
        ctypes.CDLL(None).free(ctypes.c_void_p(first.data_ptr()))
        second = torch.empty_like(first)
        assert second.data_ptr() == first.data_ptr()
        assert live_bytes() - before == 64 * MIB


def test_tag_refuses_what_is_no_tensor():
    with pytest.raises(TypeError, match="expected a tensor, not list"):
        tag([])
    assert tag(torch.empty(3, device="meta")) is None


@pytest.mark.parametrize("name", ["tiny ops", "LSTM decoder", "transformer", "ResNet-18"])
@isolated
def test_op_names_match_record_function(name):
    assert_ops_match_record_function(workloads.WORKLOADS[name]("cpu"))


def train():
    torch.manual_seed(1)
    net = nn.Sequential(
        nn.Conv1d(2, 8, 3), nn.BatchNorm1d(8), nn.Dropout(), nn.Flatten(), nn.Linear(48, 1)
    )
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(3):
        loss = net(torch.randn(4, 2, 8)).square().mean()
        loss.backward()
        optimizer.step()
    return [loss, *net.parameters(), *(each.grad for each in net.parameters())]


@pytest.mark.parametrize("deep", [False, True])
def test_values_and_gradients_are_bit_identical(deep):
    plain = train()
    with graphtrace.trace(deep=deep):
        assert all(map(torch.equal, plain, train()))


def test_in_place_checks_and_torch_func_still_work(traced):
    y = torch.ones(2, requires_grad=True).exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert torch.func.grad(torch.sum)(torch.zeros(2)).tolist() == [1, 1]


@isolated
def test_torch_profiler_works_beside_it_and_counts_the_same_bytes():
    with graphtrace.trace(deep=True), torch.profiler.profile(profile_memory=True) as profiler:
        before = live_bytes()
        kept = train()
        traced = live_bytes() - before
    events = profiler.profiler.kineto_results.events()
    assert (
        sum(event.nbytes() for event in events if event.name() == "[memory]") == traced > len(kept)
    )
    assert "aten::convolution" in {event.name() for event in events}


@isolated
def test_a_compiled_optimizer_and_step_call_still_count():
    warnings.filterwarnings("error", category=UserWarning)
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimizer = torch.optim.SGD([weight], lr=1.0)
    with graphtrace.trace():
        for function in (optimizer.step, lambda: graphtrace.step()):
            compiled = torch.compile(function, backend="eager")
            for _ in range(3):
                compiled()
        assert (tag(torch.ones(1)).step, weight.tolist()) == (6, [-2, -2])


@pytest.mark.stress
@isolated
def test_memory_is_flat_over_a_million_steps_with_generated_code():
    names = {"x": torch.ones(2, requires_grad=True)}

    def run(first, end):
        for number in range(first, end):
            if number % 8:
                names["x"].sin()
            else:
                eval(compile("x.cos()", f"<generated {number}>", "eval"), names)
            graphtrace.step()
        return resident_bytes()

    with graphtrace.trace():
        start, settled, end = run(0, 10), run(10, 300_000), run(300_000, 1_000_000)
    assert end - settled < 2 * MIB
    assert end - start < 32 * MIB

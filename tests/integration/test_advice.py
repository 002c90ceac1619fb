"""For each rule: the advice is given, and once it is applied the leak is gone."""

import collections
from typing import NamedTuple

import pytest
import torch

from benchmarks.processes import in_new_process
from graphtrace import advice
from tests.support.helpers import diagnose, first_paths, run_and_report

PRELUDE = """
import atexit, collections, functools, gc, itertools, weakref, torch
from torch import nn
net = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
x = lambda: torch.randn(64, 64)
"""


class Case(NamedTuple):
    rule: str
    says: str
    program: str
    edit: tuple[str, str] | None = None  # None applies the report's own fixed line
    leaks: bool = True  # or else it only holds


CASES = [
    Case(
        "graphs_pile_up",
        "`kept` keeps tensors that require grad",
        "kept = []\ndef step():\n  kept.append(net(x()).mean())",
    ),
    Case(
        "running_total",
        "the nodes of every step's graph",
        "total = 0\ndef step():\n  global total\n  loss = net(x()).mean()\n  loss.backward()\n"
        "  total += loss",
    ),
    Case("small_view", "clone()", "kept = []\ndef step():\n  kept.append(x()[0, :2])"),
    Case(
        "stored_exception",
        "each traceback keeps every local",
        "errors = []\ndef fail(batch): raise KeyError\ndef step():\n  try: fail(x())\n"
        "  except KeyError as error:\n    errors.append(error)",
    ),
    Case(
        "carried_state",
        "This changes gradients",
        "state = x()\ndef step():\n  global state\n  state = net(state)\n"
        "  state.sum().backward(retain_graph=True)",
        ("net(state)", "net(state.detach())"),
    ),
    Case(
        "carried_state",
        "run this loop under torch.no_grad()",
        "state = x()\ndef step():\n  global state\n  state = net(state)",
        ("def step", "@torch.no_grad()\ndef step"),
    ),
    Case(
        "buffer_filled_with_gradients_on",
        "compute what you write under torch.no_grad()",
        "values, at = torch.zeros(8, 64), itertools.cycle(range(8))\ndef step():\n"
        "  values[next(at)] = net(x()).mean(0)",
    ),
    Case(
        "graphs_outlive_backward",
        "saved.clear()",
        "saved = []\ndef step():\n  saved.extend(net(x()).mean() for _ in range(9))\n"
        "  torch.stack(saved[-9:]).sum().backward()",
        (".backward()", ".backward(); saved.clear()"),
    ),
    Case(
        "scalar_on_a_buffer",
        "store the item()",
        "kept = []\ndef step():\n  kept.append(x().resize_(()))",
    ),
    Case(
        "entries_pile_up",
        "pop() each entry",
        "jobs, ids = {}, itertools.count()\ndef step():\n  jobs[key := next(ids)] = x()",
        ("] = x()", "] = x(); jobs.pop(key)"),
    ),
    Case(
        "collective_handles",
        "handles.clear()",
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "handles = []\ndef step():\n  handles.append(dist.all_reduce(x(), async_op=True))\n"
        "  handles[-1].wait()",
        (".wait()", ".wait(); handles.clear()"),
    ),
    Case(
        "optimised_by_hand",
        "a leaf again",
        "w = x().requires_grad_()\ndef step():\n  global w\n"
        "  (g,) = torch.autograd.grad(w.sin().sum(), w)\n  w = (w - g).clamp(-1, 1)",
    ),
    Case(
        "linked_objects",
        "set `.parent` to None",
        "last = None\ndef step():\n  global last\n  new = x()\n  new.parent = last\n  last = new",
        ("parent = last", "parent = None"),
    ),
    Case(
        "sliding_window",
        "deque(maxlen=",
        "window = torch.zeros(4, 64)\nrows = collections.deque(maxlen=4)\ndef step():\n"
        "  global window\n  row = net(x()).mean(0)\n  window = torch.cat((window[1:], row[None]))",
        ("window = torch.cat((window[1:], row[None]))", "rows.append(row); torch.stack([*rows])"),
    ),
    Case(
        "create_graph",
        "set `.grad` to None",
        "def step():\n  net(x()).mean().backward(create_graph=True)",
        ("True)", "True); net.zero_grad()"),
    ),
    Case(
        "output_on_context",
        "ctx.save_for_backward()",
        "class F(torch.autograd.Function):\n  @staticmethod\n  def forward(ctx, a):\n"
        "    out = a * 2\n    ctx.out = out\n    return out\n"
        "gc.disable()\ndef step():\n  F.apply(net(x()))",
        ("ctx.out = out", "ctx.save_for_backward(out)"),
    ),
    Case(
        "stuck_cycle",
        "pack tensor.detach()",
        "def step():\n  with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):\n"
        "    net(x())",
        ("hooks(lambda t: t,", "hooks(lambda t: t.detach(),"),
    ),
    Case(
        "stuck_cycle",
        "a detached copy of `seen`",
        "def step():\n  out = net(x())\n  seen = out.sum()\n  "
        "out.register_hook(lambda g: g * seen)",
        ("out.sum()", "out.sum().detach()"),
    ),
    Case(
        "collectable_cycle",
        "gc.collect() would free it",
        "gc.disable()\nclass Box: pass\ndef step():\n  box = Box()\n  box.data = "
        "x()\n  box.me = box",
        ("= box", "= weakref.ref(box)"),
    ),
    Case(
        "suspended_generator",
        "close() each one",
        "streams = []\ndef stream(data): yield from data\ndef step():\n"
        "  streams.append(stream(x()))\n  next(streams[-1])",
        ("next(streams[-1])", "next(streams[-1]); streams[-1].close()"),
    ),
    Case(
        "function_cache",
        "small maxsize",
        "@functools.lru_cache(maxsize=None)\ndef norm(t): return 1\ndef step():\n  norm(x())",
        ("None", "2"),
    ),
    Case(
        "hooks_pile_up",
        "handle.remove()",
        "def step():\n  handle = net.register_forward_hook(lambda *_, mask=x(): None)\n  net(x())",
        ("  net(x())", "  net(x()); handle.remove()"),
    ),
    Case(
        "optimizer_grows",
        "make a new optimizer",
        "optimizer = torch.optim.SGD(net.parameters())\ndef step():\n"
        "  optimizer.add_param_group({'params': [nn.Parameter(x())]})",
        ("optimizer.add_param_group({'params': [nn.Parameter(x())]})", "torch.optim.SGD([x()])"),
    ),
    Case(
        "tensors_pile_up",
        "deque(maxlen=",
        "kept = []\ndef step():\n  kept.append(x())",
        ("[]", "collections.deque(maxlen=4)"),
    ),
    Case(
        "plain_reference",
        "keep only the part",
        "seen = x()\ndef step():\n  global seen\n  seen = torch.cat([seen, x()])",
        ("[seen, ", "[seen[-64:], "),
    ),
    Case(
        "native_callback",
        "unregister it",
        "class Log:\n  def close(self): pass\ndef step():\n  log = Log()\n  log.data = x()\n"
        "  atexit.register(log.close)",
        ("(log.close)", "(log.close); atexit.unregister(log.close)"),
    ),
    Case(
        "native_code",
        "hands its result to",
        "futures = []\ndef step():\n  futures.append(torch.futures.Future())\n"
        "  futures[-1].set_result(x())",
        ("set_result(x())", "set_result(x().sum().item())"),
    ),
    Case(
        "torch_mechanism",
        "cache_enabled=False",
        "cast = torch.autocast('cpu')\ncast.__enter__()\ndef step():\n  net(x().requires_grad_())",
        ("'cpu'", "'cpu', cache_enabled=False"),
    ),
    Case(
        "one_graph",
        "`last` keeps an autograd graph",
        "def step():\n  global last\n  last = net(torch.randn(4096, 64)).mean()",
        leaks=False,
    ),
]


def held(report):
    return report["live_bytes"]["cpu"] + 512 * sum(each["nodes"] for each in report["holders"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.rule)
def test_applying_the_advice_ends_the_leak(case):
    source = PRELUDE + case.program
    before = in_new_process(diagnose, source)
    finding = before["leaks" if case.leaks else "holders"][0]
    assert case.says in finding["advice"]

    old, new = case.edit or (finding["kept_at"]["code"], finding["fixed_line"])
    assert source.count(old) == 1
    after = in_new_process(diagnose, source.replace(old, new))
    assert after["leaks"] == []
    assert 2 * held(after) < held(before)


def test_every_rule_that_has_a_fix_has_a_case():
    untested = {rule.__name__ for rule in advice.RULES} - {case.rule for case in CASES}
    without_fix = {"parameters", "graph_in_use", "tensors_in_use", "made_in_advance"}
    assert untested - without_fix == {
        "notebook_results",  # test_notebooks.py has these two
        "last_error",
        "computed_with_gradients_on",  # below
        "open_figures",  # test_host.py has these four
        "mapped_file",
        "copied_by_workers",
        "native_memory",
    }


@pytest.mark.slow
def test_an_evaluation_with_gradients_on_gets_no_grad(tmp_path):
    source = PRELUDE + (
        "def evaluate():\n  return sum([net(x()).mean() for _ in range(200)])\n"
        "score = evaluate()\nprint(score.shape)"
    )
    (leak,) = run_and_report(tmp_path, source)[1]["leaks"]
    fixed = source.replace(leak["kept_at"]["code"], leak["fixed_line"])
    result, report = run_and_report(tmp_path, fixed, "--fail-on-leak")
    assert (result.returncode, result.stdout) == (0, "torch.Size([])\n")
    assert max(sample[-1] for sample in report["timeline"]) < leak["bytes"] / 10


def test_a_replay_buffer_is_not_blamed_for_the_graphs_that_save_its_items():
    program = (
        "import random\nmemory, scores = [], []\ndef step():\n  memory.append(state := x())\n"
        "  scores.append(net[0](state).sum())\n  torch.cat(random.choices(memory, k=8))"
    )
    report = in_new_process(diagnose, PRELUDE + program)
    assert first_paths(report["leaks"]) == ["program.scores[*]"]
    assert first_paths(report["growing"]) == ["program.memory[*]"]


def test_holders_that_are_fine_get_no_fix():
    program = (
        "optimizer = torch.optim.Adam(net.parameters())\ndef step():\n  global loss, batch\n"
        "  loss = net(batch := x()).mean()\n  loss.backward()\n  optimizer.step()"
    )
    holders = in_new_process(diagnose, PRELUDE + program)["holders"]
    assert len(holders) >= 3 and [each["advice"] for each in holders if each["fix"]] == []


def test_the_deque_keeps_the_gradients_that_detach_would_cut():
    weight = torch.arange(3.0, requires_grad=True)
    window, rows = torch.zeros(4, 3), collections.deque(maxlen=4)
    for step in range(9):
        rows.append((weight * step).sin())
        window = torch.cat((window[1:], rows[-1][None]))
    windows = (window, torch.stack([*rows]), torch.cat((window[:-1].detach(), rows[-1][None])))
    old, fixed, cut = (torch.autograd.grad(w.sum(), weight, retain_graph=True)[0] for w in windows)
    assert torch.allclose(old, fixed) and not torch.allclose(old, cut)

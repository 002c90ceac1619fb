"""The judge, on evidence built by hand and on generated histories."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphtrace.growth.judge import judge, raises_alarm
from graphtrace.model.evidence import Births, Data, Evidence, Fate, Graphs, Keeper, Reading, Setting
from graphtrace.model.verdict import Reason, Status

KIB, MIB = 1 << 10, 1 << 20


def readings(steps, each, nodes=0):
    return tuple(
        Reading(s, s, s * each, s * (each + 200), s * nodes, s) for s in (steps // 2, steps)
    )


def every_step(steps, **changes):
    return replace(Births(steps, steps, steps, 1, passes_in_last_step=1), **changes)


def data(steps=100, each=MIB, births=None, **facts):
    content = {name: facts.pop(name) for name in set(facts) & set(Data.__annotations__)}
    return Evidence(
        readings(steps, each), None, Data(births or every_step(steps), **content), **facts
    )


def graphs(steps=100, each=KIB, births=None, **facts):
    content = {name: facts.pop(name) for name in set(facts) & set(Graphs.__annotations__)}
    return Evidence(
        readings(steps, each, 5), Graphs(births or every_step(steps), **content), **facts
    )


ONE_STEP = Births(100, passes_in_last_step=100)
EACH_EPOCH = Births(10, 10, 901, 100, passes_in_last_step=1)
CASES = {
    "outputs that are never used": (data(), Reason.NEVER_USED_AGAIN),
    "a replay buffer": (data(is_read_again=True), Reason.READ_AGAIN),
    "gathered outputs": (data(is_joined=True), Reason.ENDS_IN_RESULT),
    "a deque that is filling": (data(bound=1000), Reason.BOUNDED),
    "a deque that is full": (data(bound=100), Reason.STOPPED),
    "a metric that resets": (data(has_dropped_items=True), Reason.EMPTIED),
    "a warm-up": (data(births=every_step(20, idle_steps=80)), Reason.STOPPED),
    "a sample each epoch": (data(each=KIB, births=EACH_EPOCH), Reason.OCCASIONAL),
    "a large copy each epoch": (data(births=EACH_EPOCH), Reason.HAS_BECOME_LARGE),
    "five folds": (data(each=KIB, births=Births(5, 5, 400, 100)), Reason.NO_GROWTH),
    "a log of losses": (data(each=4), Reason.SLOW),
    "a very long log of losses": (data(10**6, each=4), Reason.NEVER_USED_AGAIN),
    "slices": (data(each=16 * KIB, is_views=True), Reason.PINS_BUFFERS),
    "inference after training": (data(births=ONE_STEP), Reason.NEVER_USED_AGAIN),
    "a key/value cache": (
        data(births=ONE_STEP, keeper=Keeper.LIBRARY_CALL),
        Reason.LIBRARY_AT_WORK,
    ),
    "workspaces": (data(keeper=Keeper.SCRATCH), Reason.SCRATCH),
    "garbage": (data(keeper=Keeper.GARBAGE), Reason.AWAITS_COLLECTOR),
    "stuck cycles": (data(keeper=Keeper.UNREACHABLE), Reason.UNREACHABLE),
    "losses with their graphs": (graphs(each=4, has_run=True), Reason.GRAPHS_PILE_UP),
    "a full deque of graphs": (graphs(bound=101, has_run=True), Reason.STOPPED),
    "an evaluation with gradients": (
        graphs(births=ONE_STEP, fate=Fate.LAST_SEEN),
        Reason.GRAPHS_UNUSED,
    ),
    "an episode before its backward": (
        graphs(births=ONE_STEP, lines_have_run=True),
        Reason.AWAITS_BACKWARD,
    ),
    "one long forward pass": (
        graphs(births=ONE_STEP, is_recurrent=True, keeper=Keeper.FORWARD_PASS),
        Reason.ONE_PASS,
    ),
    "a pass that backward then used": (graphs(births=ONE_STEP, ran_later=True), Reason.ONE_PASS),
    "one allocation in a cell": (
        data(births=Births(1), setting=Setting.COMPARED),
        Reason.GREW_ONCE,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_verdicts(case):
    evidence, reason = CASES[case]
    assert judge(evidence) == reason


def test_plain_data_raises_an_alarm_only_once_it_is_large():
    assert not raises_alarm(data(60)) and raises_alarm(data(64))
    assert raises_alarm(data(60, device_bytes=1000 * MIB))
    assert raises_alarm(graphs(each=4))


counts = st.integers(0, 300)
births = st.builds(Births, counts, counts, counts, counts, counts, counts)
flags = st.booleans()


@st.composite
def histories(draw):
    sizes = draw(st.lists(st.integers(1, 1 << 30), min_size=1, max_size=5))
    nodes = draw(st.lists(counts, min_size=len(sizes), max_size=len(sizes)))
    return Evidence(
        tuple(Reading(at, 50 * at, s, s, nodes[at], at + 1) for at, s in enumerate(sizes)),
        draw(st.none() | st.builds(Graphs, births, counts, flags, flags, flags, flags)),
        draw(st.none() | st.builds(Data, births, flags, flags, flags, flags)),
        *(draw(st.sampled_from(each)) for each in (Keeper, Fate, Setting)),
        draw(st.none() | counts),
        *(draw(flags) for _ in range(3)),
    )


many = given(histories())


@many
def test_only_a_leak_raises_an_alarm(evidence):
    assert judge(evidence).status == Status.LEAK or not raises_alarm(evidence)


@many
def test_what_is_level_between_repeated_steps_is_no_leak(evidence):
    level = tuple(replace(evidence.readings[0], step=step) for step in (8, 16, 24))
    assert (
        judge(replace(evidence, readings=level, setting=Setting.REPEATED)).status == Status.HOLDER
    )


@many
def test_a_sign_of_use_never_makes_a_leak(evidence):
    if evidence.data and judge(evidence).status != Status.LEAK:
        for sign in ("is_read_again", "is_joined"):
            used = replace(evidence, data=replace(evidence.data, **{sign: True}))
            assert judge(used).status != Status.LEAK


@given(st.integers(8, 10**5), st.integers(1, 1 << 30), flags, st.sampled_from(Setting))
def test_graphs_from_every_step_are_a_leak_at_any_size(steps, each, has_run, setting):
    assert judge(graphs(steps, each, has_run=has_run, setting=setting)).status == Status.LEAK

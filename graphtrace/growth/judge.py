"""The one judge. It is a pure function of a holder's evidence, and every interface calls it."""

from dataclasses import replace
from itertools import pairwise

from graphtrace.model.evidence import Births, Data, Evidence, Fate, Graphs, Keeper, Setting
from graphtrace.model.verdict import Reason, Status

FEWEST_PASSES = 8
FEWEST_PASSES_IF_LARGE = 3
FEWEST_PASSES_WITHOUT_STEPS = 32  # fewer are a few samples or folds
STEADY_SHARE_OF_STEPS = 1 / 3
# Under both of these a pass, it is a log of a few numbers.
SMALLEST_BYTES, SMALLEST_COST = 1 << 10, 8 << 10
SMALLEST_NATIVE_LEAK = 256 << 20

ALARM_STEPS = 32  # long enough to outlast a warm-up
ALARM_SECONDS, ALARM_SECONDS_IF_LARGE = 10.0, 3.0
# What the source may yet look up, join or reset raises no alarm under this size.
ALARM_COST_IF_IN_DOUBT = 1 << 30


def judge(evidence: Evidence) -> Reason:
    if evidence.keeper == Keeper.SCRATCH:
        return Reason.SCRATCH
    if by_size := BY_SIZE_ALONE.get(evidence.keeper):
        has_grown = evidence.readings[-1].cost > evidence.readings[0].cost
        return by_size(evidence) if has_grown else Reason.NO_GROWTH
    graphs, data = evidence.graphs, evidence.data
    grown = [each.births for each in (graphs, data) if each and _has_grown(evidence, each)]
    if not grown:
        return Reason.GREW_ONCE if _is_larger_in_comparison(evidence) else Reason.NO_GROWTH
    if evidence.keeper in (Keeper.GARBAGE, Keeper.UNREACHABLE):
        return _judge_cycles(evidence, grown[0])
    found = []
    # Data first: where that leaks too, dropping the items is the fix for both.
    if data and _has_grown(evidence, data):
        found.append(_judge_data(evidence, data))
    if graphs and _has_grown(evidence, graphs):
        found.append(_judge_graphs(evidence, graphs))
    return next((each for each in found if each.status == Status.LEAK), found[0])


def raises_alarm(evidence: Evidence) -> bool:
    """Whether a leak is sure enough, and serious enough, to tell a job that is still running."""
    reason = judge(evidence)
    if reason.status != Status.LEAK:
        return False
    if evidence.graphs and evidence.data and raises_alarm(replace(evidence, data=None)):
        return True
    births = (evidence.graphs or evidence.data or Data(Births(0))).births
    if reason.blames_graphs or reason == Reason.UNREACHABLE:
        is_sure = evidence.fate == Fate.GONE or evidence.is_large or births.step_span >= ALARM_STEPS
        return is_sure or _has_lasted(evidence)
    is_in_doubt = evidence.data is not None and evidence.data.may_be_used
    return evidence.is_large and (
        not is_in_doubt or evidence.readings[-1].cost >= ALARM_COST_IF_IN_DOUBT
    )


def _has_grown(evidence: Evidence, content: Graphs | Data) -> bool:
    *earlier, now = evidence.readings
    births = content.births
    if births.passes < _fewest_passes(evidence):
        return False
    if any(each.cost < now.cost or each.nodes < now.nodes for each in earlier):
        return True
    if earlier and evidence.setting != Setting.WATCHED:
        return False
    # Never seen smaller. A model or a checkpoint is also made piece by piece, so it takes more.
    is_graphs = isinstance(content, Graphs)
    return is_graphs or evidence.is_added_to_in_source or births.steps >= FEWEST_PASSES


def _is_larger_in_comparison(evidence: Evidence) -> bool:
    *earlier, now = evidence.readings
    return evidence.setting == Setting.COMPARED and all(each.cost < now.cost for each in earlier)


def _fewest_passes(evidence: Evidence) -> int:
    is_plain = evidence.is_large or evidence.setting != Setting.WATCHED
    return FEWEST_PASSES_IF_LARGE if is_plain else FEWEST_PASSES


def _has_lasted(evidence: Evidence) -> bool:
    seconds = evidence.readings[-1].time - evidence.readings[0].time
    return seconds >= (ALARM_SECONDS_IF_LARGE if evidence.is_large else ALARM_SECONDS)


def _is_level(evidence: Evidence) -> bool:
    """It was no smaller at the reading before, though steps have passed."""
    if len(evidence.readings) < 2:
        return False
    before, now = evidence.readings[-2:]
    return now.step > before.step and now.cost <= before.cost and now.nodes <= before.nodes


def _has_stopped(evidence: Evidence, births: Births) -> bool:
    # The newest item or two often have a name of their own, and are not counted here.
    if evidence.bound and evidence.readings[-1].items >= evidence.bound - 2:
        return True
    if evidence.setting == Setting.COMPARED:
        return False
    if evidence.setting == Setting.REPEATED and _is_level(evidence):
        return True
    if births.idle_steps > max(2, 3 * births.longest_step_gap, births.step_span / 10):
        return True
    # What grows with the steps has not stopped just because the steps have.
    return births.steps < 2 and births.idle > max(3 * births.longest_gap, 0.5)


def _judge_pages(evidence: Evidence) -> Reason:
    if evidence.keeper == Keeper.MAPPED_FILE:
        return Reason.FILE_PAGES
    return Reason.STOPPED if _is_level(evidence) else Reason.FILLS_BUFFER


def _judge_native(evidence: Evidence) -> Reason:
    """Nothing shows whether it is still wanted, so only a long and even rise is a leak."""
    readings, (first, now) = evidence.readings, (evidence.readings[0], evidence.readings[-1])
    middle = min(readings, key=lambda each: abs(each.time - (first.time + now.time) / 2))
    if not first.time < middle.time < now.time:
        return Reason.NATIVE_GROWTH
    early = (middle.cost - first.cost) / (middle.time - first.time)
    late = (now.cost - middle.cost) / (now.time - middle.time)
    if 8 * late < early:
        return Reason.STOPPED
    rises = sum(b.cost - a.cost >= now.cost / 16 for a, b in pairwise(readings))
    is_even = early <= 3 * late <= 9 * early and rises >= FEWEST_PASSES_IF_LARGE
    is_leak = is_even and now.cost >= SMALLEST_NATIVE_LEAK and evidence.keeper == Keeper.NATIVE
    return Reason.NATIVE_LEAK if is_leak and evidence.fate != Fate.GONE else Reason.NATIVE_GROWTH


# These have no items that were added, and no source that uses them.
BY_SIZE_ALONE = {
    **dict.fromkeys((Keeper.MAPPED_FILE, Keeper.MADE_IN_ADVANCE), _judge_pages),
    **dict.fromkeys((Keeper.NATIVE, Keeper.NATIVE_CACHE), _judge_native),
}


def _judge_cycles(evidence: Evidence, births: Births) -> Reason:
    if evidence.fate == Fate.GONE:
        return Reason.EMPTIED
    if evidence.keeper == Keeper.GARBAGE:
        return Reason.AWAITS_COLLECTOR
    is_over = _has_stopped(evidence, births) and not evidence.is_large
    return Reason.STOPPED if is_over else Reason.UNREACHABLE


def _judge_graphs(evidence: Evidence, graphs: Graphs) -> Reason:
    births, is_repeated = graphs.births, evidence.setting != Setting.WATCHED
    if graphs.ran_later and not graphs.has_run:
        return Reason.ONE_PASS
    # A graph that is replaced may still reach a few steps back.
    is_replaced = graphs.has_run or evidence.has_dropped_items
    if births.steps >= (
        FEWEST_PASSES if is_replaced and not is_repeated else FEWEST_PASSES_IF_LARGE
    ):
        is_over = is_repeated or births.idle_steps >= births.step_span or bool(evidence.bound)
        if is_over and _has_stopped(evidence, births) and (is_repeated or not evidence.is_large):
            return Reason.STOPPED
        return Reason.GRAPHS_PILE_UP
    if evidence.setting == Setting.REPEATED:
        return Reason.ONE_PASS
    if graphs.has_run:
        # Inner loops call backward too, and end in the backward pass of one step.
        is_one_step = graphs.ran_later or births.idle_steps > 0
        is_many = graphs.backward_passes >= _fewest_passes(evidence) and not is_one_step
        return Reason.GRAPHS_PILE_UP if is_many else Reason.ONE_PASS
    return _judge_unused_graphs(evidence, graphs)


def _judge_unused_graphs(evidence: Evidence, graphs: Graphs) -> Reason:
    """Until its backward comes, a long forward pass looks like an evaluation with gradients."""
    is_replaced = evidence.has_dropped_items or evidence.fate == Fate.GONE
    if evidence.keeper == Keeper.LIBRARY_CALL:
        return Reason.ONE_PASS if graphs.is_recurrent else Reason.LIBRARY_AT_WORK
    if graphs.is_recurrent:
        was_seen_growing = len(evidence.readings) > 1
        if is_replaced or evidence.keeper == Keeper.FORWARD_PASS or not was_seen_growing:
            return Reason.ONE_PASS
    if evidence.fate == Fate.GONE or graphs.births.idle_steps >= 2:
        return Reason.GRAPHS_UNUSED
    if graphs.lines_have_run and graphs.backward_passes < FEWEST_PASSES:
        return Reason.AWAITS_BACKWARD
    if evidence.fate == Fate.LAST_SEEN or (_has_lasted(evidence) and not is_replaced):
        return Reason.GRAPHS_UNUSED
    return Reason.AWAITS_BACKWARD


def _is_steady(evidence: Evidence, births: Births) -> bool:
    if evidence.setting == Setting.COMPARED:
        return True
    in_most_steps = births.steps >= STEADY_SHARE_OF_STEPS * births.step_span
    if in_most_steps and births.steps >= _fewest_passes(evidence):
        return True
    # A loop that has no steps: before, after or without any training.
    is_loop = births.passes_in_last_step >= max(FEWEST_PASSES_WITHOUT_STEPS, births.passes / 2)
    return is_loop and not births.idle_steps and evidence.setting == Setting.WATCHED


def _judge_data(evidence: Evidence, data: Data) -> Reason:
    births, now = data.births, evidence.readings[-1]
    if data.is_views and evidence.is_large and not evidence.bound:
        return Reason.PINS_BUFFERS
    if evidence.fate == Fate.GONE:
        return Reason.EMPTIED
    if _has_stopped(evidence, births):
        return Reason.STOPPED
    if _is_level(evidence):
        is_renewed = births.idle_steps < now.step - evidence.readings[-2].step
        if is_renewed or evidence.has_dropped_items:
            return Reason.STOPPED
    if evidence.has_dropped_items:
        return Reason.EMPTIED
    if evidence.bound or evidence.is_bounded_in_source:
        return Reason.BOUNDED
    is_steady = _is_steady(evidence, births)
    passes = births.step_span if births.steps > 1 else births.passes
    is_slow = now.bytes < SMALLEST_BYTES * passes and now.cost < SMALLEST_COST * passes
    if data.is_views and is_steady and not is_slow:
        return Reason.PINS_BUFFERS
    if data.is_joined:
        return Reason.ENDS_IN_RESULT
    if data.is_read_again:
        return Reason.READ_AGAIN
    if evidence.keeper == Keeper.LIBRARY_CALL and births.steps < FEWEST_PASSES:
        return Reason.LIBRARY_AT_WORK
    if not is_steady:
        return Reason.HAS_BECOME_LARGE if evidence.is_large else Reason.OCCASIONAL
    return Reason.SLOW if is_slow and not evidence.is_large else Reason.NEVER_USED_AGAIN

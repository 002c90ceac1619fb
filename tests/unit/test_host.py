"""Host memory adds up to the kernel's figures, whatever the captures say."""

from hypothesis import given
from hypothesis import strategies as st

from graphtrace.growth.judge import judge
from graphtrace.host.tree import TreeMemory, TreeReading, Usage, Word, joined
from graphtrace.model.evidence import Evidence, Keeper, Reading
from graphtrace.model.host import Cause, Figures, Resident
from graphtrace.model.report import ReportRecord
from graphtrace.model.verdict import Reason
from graphtrace.reports import text

MIB = 1 << 20
sizes = st.integers(0, 4000).map(lambda count: count * MIB)
residents = st.builds(Resident, sizes, sizes, sizes)
parts = ("tensors", "untouched", "arrays", "objects", "figures", "pinned", "freed", "mapped")
figures = st.builds(Figures, resident=residents, **dict.fromkeys(parts, sizes))


def usage(anonymous, share=None, parent=0):
    own, part = Resident(anonymous * MIB), Resident((share or anonymous) * MIB)
    return Usage("python", parent, bool(parent), own, part)


def by_cause(host, column="bytes"):
    return {each.cause: each[column] // MIB for each in host.causes if each[column]}


@given(
    st.lists(
        st.tuples(residents, st.booleans(), sizes, st.lists(figures, max_size=3)),
        min_size=1,
        max_size=4,
    )
)
def test_causes_and_processes_add_up_to_the_kernels_figure(processes):
    memory, usages = TreeMemory(), {}
    for pid, (resident, is_forked, _, captures) in enumerate(processes, 1):
        share = Resident(*(each // len(processes) for each in resident))
        usages[pid] = Usage("python", int(pid > 1), is_forked and pid > 1, resident, share)
        for each in captures:
            memory.member(pid, 1).examined(each, {})
    memory.read(TreeReading(1, usages))
    for pid, (resident, _, tensors, _) in enumerate(processes, 1):
        memory.hear(memory.member(pid, 1), Word(1, 0, resident, tensors), is_capture=True)
    kernel = sum(sum(each.share) for each in usages.values())
    for host, total in (memory.section(), kernel), (joined([memory.section()] * 2), 2 * kernel):
        assert host.bytes == total == sum(each.bytes for each in host.causes)
        assert total == sum(each.bytes for each in host.processes)
        assert host.growth == sum(each.growth for each in host.causes)


def test_pages_that_children_copy_are_told_from_those_that_they_allocate():
    memory = TreeMemory()
    memory.read(TreeReading(1, {1: usage(900, 300), 2: usage(900, 300, 1), 3: usage(900, 300, 1)}))
    memory.read(TreeReading(2, {1: usage(900, 500), 2: usage(950, 550, 1), 3: usage(900, 500, 1)}))
    growth = by_cause(memory.section(), "growth")
    assert growth == {Cause.COPY_ON_WRITE: 600, Cause.UNEXAMINED: 50}
    assert memory.copied[1] == (600 * MIB, 2)


def test_a_killed_job_opens_with_its_memory_and_owns_up_to_what_no_capture_saw():
    memory = TreeMemory()
    for size in (0, 500):
        seen = Figures(resident=Resident((300 + size) * MIB), arrays=size * MIB)
        memory.member(1, 1).examined(seen, {Cause.ARRAYS: ["train.frames"]})
    memory.read(TreeReading(1, {1: usage(1000)}))
    host = memory.section()
    assert by_cause(host) == {Cause.ARRAYS: 500, Cause.NATIVE: 300, Cause.UNEXAMINED: 200}
    host.was_killed = True
    first, _, largest = text.render(ReportRecord(host=host, measured="1 step")).splitlines()[:3]
    assert "killed the job" in first and "train.frames" in largest


def test_the_fullest_moment_ignores_library_pages_that_the_kernel_takes_back():
    memory = TreeMemory()
    member = memory.member(1, 1)
    for time, file, tensors in (1, 300, 500), (2, 100, 0):
        resident = Resident(800 * MIB, file * MIB)
        member.examined(Figures(1, resident, tensors * MIB, freed=(500 - tensors) * MIB), {})
        memory.read(TreeReading(time, {1: Usage("python", 0, False, resident, resident)}))
        memory.hear(member, Word(time, 0, resident, tensors * MIB), is_capture=True)
    assert memory.section().trimmable == 500 * MIB


def test_the_timeline_of_a_long_job_stays_short_and_keeps_its_highest_point():
    memory = TreeMemory()
    for time in range(1, 5000):
        memory.read(TreeReading(time, {1: usage(900 if time == 777 else 100)}))
    timeline = memory.section().timeline
    assert len(timeline) <= 128 and max(each.bytes for each in timeline) == 900 * MIB


def native(*costs, keeper=Keeper.NATIVE):
    readings = (Reading(at, at, each * MIB, each * MIB) for at, each in enumerate(costs))
    return judge(Evidence(tuple(readings), keeper=keeper))


def test_native_memory_is_a_leak_only_after_a_long_and_even_rise():
    assert native(0, 100, 200, 300, 400) == Reason.NATIVE_LEAK
    assert native(0, 100, 200, 300, 400, keeper=Keeper.NATIVE_CACHE) == Reason.NATIVE_GROWTH
    assert native(0, 25, 50, 75, 100) == native(0, 0, 0, 0, 400) == Reason.NATIVE_GROWTH
    assert native(0, 300, 400, 400, 401) == Reason.STOPPED

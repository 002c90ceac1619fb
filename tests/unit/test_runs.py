"""Which processes make one run, and what their merged report says."""

from graphtrace.reports.report import Report
from graphtrace.supervisor import directory, merge, runs
from graphtrace.supervisor.directory import Entry, ProcessStatus


def status(started, seconds=10, rank=0, world_size=1, **fields):
    fields = {"finished": True, "supervisor": f"s{started}-{rank}", "step": 5} | fields
    return ProcessStatus(
        rank, world_size, "host", 1, "", "", 0, started, started + seconds, **fields
    )


def save(folder, *statuses):
    for each in statuses:
        Entry(folder / f"rank{each.rank}-{each.started}", each).write_status()


def starts(folder):
    found = runs.runs_of(directory.entries(folder)[0])
    return [sorted(entry.status.started for entry in run.entries) for run in found]


def test_processes_that_overlap_are_one_run_whatever_their_ranks(tmp_path):
    save(tmp_path, status(1000), status(2000), status(2001), status(2002, world_size=8))
    assert starts(tmp_path) == [[2000, 2001, 2002], [1000]]


def test_cleaning_removes_whole_runs(tmp_path):
    for run in range(1, 8):
        save(
            tmp_path,
            *(status(1000 * run + r, rank=r, world_size=2, finished=not r) for r in (0, 1)),
        )
    runs.remove_old_runs(tmp_path)
    assert starts(tmp_path) == [[1000 * run, 1000 * run + 1] for run in range(7, 2, -1)]


def test_a_kill_for_memory_is_said():
    killed = status(0, finished=False, killed_for_memory=True)
    (note,) = merge.merged([merge.Part(killed, Report())], []).notes
    assert "killed by the kernel" in note and "out of memory" in note

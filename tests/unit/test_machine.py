"""Limits and kills, read from a made-up /proc and /sys."""

import subprocess
import sys

import pytest

from graphtrace.model import processes
from graphtrace.supervisor import machine

PID, GIB = 2**30, 1 << 30
LAYOUTS = {
    "v1": {
        f"proc/{PID}/cgroup": "5:cpu:/other\n4:memory:/slurm/job",
        "sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes": str(2**62),
        "sys/fs/cgroup/memory/slurm/memory.limit_in_bytes": str(8 * GIB),
        "sys/fs/cgroup/memory/slurm/memory.stat": f"total_cache {GIB}\ntotal_rss {3 * GIB}",
        "sys/fs/cgroup/memory/slurm/job/memory.oom_control": "under_oom 0\noom_kill 1",
    },
    "v2": {
        f"proc/{PID}/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/memory.max": str(8 * GIB),
        "sys/fs/cgroup/pod/memory.stat": f"anon {2 * GIB}\nfile {GIB}\nshmem {GIB}",
        "sys/fs/cgroup/pod/app/memory.events": "oom 4\noom_kill 1",
    },
}


@pytest.fixture(params=LAYOUTS)
def root(request, tmp_path):
    files = LAYOUTS[request.param] | {"proc/meminfo": f"MemAvailable: {100 << 20} kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_tightest_level_counts_and_the_page_cache_does_not(root):
    assert machine.free_bytes(PID, root) == 5 * GIB


def test_only_a_new_and_recent_kill_counts(root):
    kills = machine.MemoryKills(PID, root)
    assert not kills.happened_within(5, now=0)
    (file,) = [each for each in root.rglob("memory.*") if "oom_kill" in each.read_text()]
    file.write_text("oom_kill 2")
    assert kills.happened_within(5, now=1) and not kills.happened_within(5, now=7)


@pytest.mark.parametrize("name", ["graphtrace-copy", "pt_data_worker"])
def test_a_copy_that_outlives_its_process_is_not_taken_for_part_of_the_job(name):
    source = f"""import os
if not os.fork():
    with open("/proc/self/comm", "w") as file: file.write({name!r})
    print(os.getpid(), flush=True)
    os.read(0, 1)"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as parent:
        orphan = int(parent.stdout.readline())
        parent.wait()
        assert processes.stat(orphan).is_capture == (name == "graphtrace-copy")

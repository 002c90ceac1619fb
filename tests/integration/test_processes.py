"""Every process of a job is seen, however it starts and ends."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests import cuda_double
from tests.support.helpers import (
    cli,
    first_paths,
    python,
    report_of,
    run_and_report,
    status_in,
    wait_until,
    write,
)

LEAKS = """
import os, sys, time, torch
model, kept = torch.nn.Linear(64, 64), []
def leak(count=50):
    for _ in range(count):
        kept.append(model(torch.randn(64, 64)).tanh().sum())
"""
TOOLS = Path(sys.executable).parent
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2", [0, 1]),
        ("accelerate launch --cpu", [0]),
        ("pytest -q -p no:cacheprovider", [0]),
    ],
    ids=lambda each: str(each).split()[0],
)
def test_launchers(tmp_path, launcher, ranks):
    tool, *words = launcher.split()
    source = LEAKS + "leak()\ndef test_nothing(): pass"
    result, report = run_and_report(tmp_path, source, "--fail-on-leak", "--", TOOLS / tool, *words)
    assert result.returncode == 3, result.stderr
    assert [(leak["paths"], leak["ranks"]) for leak in report["leaks"]] == [
        (["train.kept[*]"], ranks)
    ]
    assert result.stderr.count("Leak 1 of 1") == 1


def test_a_script_on_standard_input(tmp_path):
    command = [sys.executable, "-m", "graphtrace", "run", "--fail-on-leak", "-"]
    result = subprocess.run(command, cwd=tmp_path, input=(LEAKS + "leak()").encode())
    assert result.returncode == 3


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_process_pool(tmp_path, method):
    source = f"""{LEAKS}
if __name__ == "__main__":
    import multiprocessing
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        pool.map(leak, [1] * 60)
"""
    (leak,) = run_and_report(tmp_path, source)[1]["leaks"]
    assert leak["paths"] == ["train.kept[*]"] and "PoolWorker" in leak["processes"][0]


@contextlib.contextmanager
def started(folder, *words):
    command = [sys.executable, "-m", "graphtrace", "run", "-o", "out", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, cwd=folder, env=ENVIRONMENT, start_new_session=True, **pipes
    ) as job:
        try:
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_server_with_workers(tmp_path):
    write(
        tmp_path,
        LEAKS + "async def app(scope, receive, send):\n    leak(10)\n"
        "    await send({'type': 'http.response.start', 'status': 200})\n"
        "    await send({'type': 'http.response.body'})",
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask():
        with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}") as answer:
            return answer.status

    server = f"train:app --workers 2 --lifespan off --no-access-log --port {port}"
    with started(tmp_path, "--", TOOLS / "uvicorn", *server.split()) as job:
        assert [wait_until(ask) for _ in range(20)] == [200] * 20
        job.terminate()
        assert "Leak 1 of 1" in job.communicate()[1]
    assert first_paths(report_of(tmp_path / "out")["leaks"]) == ["train.kept[*]"]


def test_a_process_that_cannot_be_watched_is_said_first(tmp_path):
    source = """
        import subprocess, sys, torch
        torch.ones(1)
        subprocess.run([sys.executable, "-I", "-c", "import time, torch; time.sleep(2)"])
    """
    result, report = run_and_report(tmp_path, source, "--fail-on-leak")
    assert result.returncode == 2 and len(report["unwatched"]) == 1
    assert result.stderr.strip().startswith("Not watched: process ")


def ours(address):
    """The processes that know this supervisor's address."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [int(path.parent.name)] * (address.encode() in path.read_bytes())
    return found


IDLES = (
    LEAKS + "leak()\nprint(os.getpid(), flush=True)\n"
    "while not os.path.exists('go'): leak(1); time.sleep(0.1)\n"
)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_job_is_reported_and_nothing_stays_behind(tmp_path, number):
    with started(tmp_path, write(tmp_path, IDLES)) as job:
        pid = int(job.stdout.readline())
        wait_until(lambda: list(tmp_path.glob("out/*.snapshot")))
        os.kill(pid, number)
        stderr = job.communicate()[1]
    assert job.returncode == -number and "train.kept[*]" in stderr
    assert ("as a killed process does" in " ".join(stderr.split())) == (number == signal.SIGKILL)
    wait_until(lambda: not ours(status_in(tmp_path / "out")["supervisor"]))


def test_the_job_outlives_its_supervisor(tmp_path):
    with started(tmp_path, write(tmp_path, IDLES + "leak(500); print('done')")) as job:
        pid = int(job.stdout.readline())
        address = wait_until(lambda: status_in(tmp_path / "out"))["supervisor"]
        (supervisor,) = (each for each in ours(address) if os.getsid(each) != os.getsid(pid))
        os.kill(supervisor, signal.SIGKILL)
        (tmp_path / "go").touch()
        stdout, stderr = job.communicate()
    assert (job.returncode, stdout) == (0, "done\n") and "the supervisor has gone" in stderr


@pytest.mark.slow
def test_two_watchers_with_one_rank_both_count(tmp_path):
    source = f"""{LEAKS}
import graphtrace
child = os.fork()
with graphtrace.watch("out"):
    first = second = []
    leak() if child else [second.append(model(torch.ones(64)).sin()) for _ in range(50)]
    time.sleep(1)
child and os.wait()
"""
    result = python(write(tmp_path, source), cwd=tmp_path, env={"SLURM_PROCID": "0"})
    report = report_of(tmp_path / "out")
    assert (len(report["leaks"]), report["notes"]) == (2, []), result.stderr


@pytest.mark.cuda
def test_out_of_memory_in_a_spawned_worker(tmp_path):
    import torch

    if not torch.version.cuda:
        pytest.skip("torch has no CUDA")
    source = """
        import torch
        def work(rank):
            kept = []
            while True:
                kept.append(torch.empty(1 << 20, device="cuda"))
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work)
    """
    result, report = run_and_report(tmp_path, source, env=cuda_double.card(500))
    assert (result.returncode, report["out_of_memory"]["verdict"]) == (1, "leak")


def test_ignoring_by_option_and_by_project_file(tmp_path):
    write(tmp_path, '[tool.graphtrace]\nignore = ["train.kept"]', "pyproject.toml")
    source = LEAKS + "leak()\nother, kept = kept, []\nleak()"
    result = cli("run", "--fail-on-leak", "--ignore", "oth*", write(tmp_path, source), cwd=tmp_path)
    assert result.returncode == 0 and "Ignored: " in result.stderr

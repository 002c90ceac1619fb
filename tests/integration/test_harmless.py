"""A job prints and exits under `graphtrace run` as it does under python."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT, cli, first_paths, isolated, run_and_report, write

# A shell line, then what plain python exits with and prints.
RUNS = {
    "long TorchScript call": ("$RUN $CASES/long_torchscript_call.py", 0, "done"),
    "handler exits": ("$RUN $CASES/preempted.py exit", 143, ""),
    "handler raises": ("$RUN $CASES/preempted.py raise", 1, ""),
    "log reader gone": ("$RUN $CASES/leaks.py 2>&1 >out.txt | true; cat out.txt", 0, "trained"),
    "log reader gone on failure": ("set -o pipefail; $RUN $CASES/fails.py 2>&1 | true", 7, ""),
    "log disk full": ("$RUN $CASES/leaks.py 2>/dev/full", 0, "trained"),
    "stderr closed": ("$RUN $CASES/leaks.py 2>&-", 0, "trained"),
    "stderr rewrapped": ("$RUN $CASES/stderr_rewrapped.py", 0, "ok"),
    "generator stops thread": ("$RUN $CASES/generator_stops_thread.py", 0, "finished"),
    "waits for all threads": ("$RUN $CASES/waits_for_all_threads.py", 0, "done"),
    "compiled optimizer": ("$RUN $CASES/compiled_optimizer.py", 0, "done"),
    "working folder removed": ("$RUN $CASES/working_folder_removed.py", 0, "done"),
    "warnings as errors": ("$RUN $CASES/warnings_as_errors.py", 0, "muted: 0"),
    "freed at once": ("$RUN $CASES/freed_at_once.py", 0, "alive after del: 0"),
    "tight limit": ("$RUN $CASES/tight_limit.py DATA 20", 0, "half the margin was still there"),
    "beside torch.profiler": ("$RUN $CASES/beside_torch_profiler.py", 0, "under 3 MiB: True"),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_job_is_unchanged(tmp_path, name):
    shell, status, printed = RUNS[name]
    variables = {
        "RUN": f"{sys.executable} -m graphtrace run",
        "CASES": str(ROOT / "tests/jobs/harmless"),
        "OMP_NUM_THREADS": "1",
    }
    result = subprocess.run(
        ["bash", "-c", shell],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stdout.strip()) == (status, printed), result.stderr


def test_the_job_sees_nothing_of_ours(tmp_path):
    write(tmp_path, "import builtins; builtins.customised = True", "site/sitecustomize.py")
    source = """
        import os, signal, threading, torch
        kept = [torch.ones(1 << 20) for _ in range(40)]  # so that there are captures
        assert customised and threading.enumerate() == [threading.main_thread()]
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        try:
            print(os.wait())
        except ChildProcessError:
            print("no children")
    """
    result, report = run_and_report(tmp_path, source, env={"PYTHONPATH": str(tmp_path / "site")})
    assert (result.returncode, result.stdout) == (0, "no children\n"), result.stderr
    assert report["processes"][0]["captures"]


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to us", "to the group"])
def test_a_signal_reaches_the_job_once(tmp_path, send):
    source = """
        import signal, time
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
        print(flush=True)
        while not heard: time.sleep(0.01)
        time.sleep(0.5)
        print(len(heard))
    """
    command = [sys.executable, "-m", "graphtrace", "run", write(tmp_path, source)]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        job.stdout.readline()
        send(job.pid, signal.SIGUSR1)
        assert (job.communicate()[0], job.returncode) == (b"1\n", 0)


def test_a_local_of_main_is_found_under_coverage(tmp_path):
    source = """
        import torch
        def main():
            model, scores = torch.nn.Linear(64, 64), []
            for _ in range(50):
                scores.append(model(torch.randn(64, 64)).tanh().sum())
        main()
    """
    _, report = run_and_report(tmp_path, source, "-m", "coverage", "run")
    assert first_paths(report["leaks"]) == ["train.main().scores[*]"]


def test_a_debugger_steps_through_none_of_our_code(tmp_path):
    source = """
        import sys, torch
        model, kept, files = torch.nn.Linear(64, 64), [], set()
        optimizer = torch.optim.SGD(model.parameters())
        sys.settrace(lambda frame, *_: files.add(frame.f_code.co_filename))
        for _ in range(100):
            kept.append(model(torch.randn(64, 64)).sum())
            optimizer.step()
        sys.settrace(None)
        print([file for file in files if "/graphtrace/" in file])
    """
    assert cli("run", write(tmp_path, source), cwd=tmp_path).stdout == "[]\n"


@pytest.mark.stress
@isolated
def test_a_snapshot_beside_a_thread_that_never_rests():
    import threading

    import torch

    import graphtrace

    modules, done, found = torch.nn.ModuleDict(), threading.Event(), []
    kept = [torch.ones(1 << 22)]

    def look():
        found.extend(graphtrace.snapshot().holders[0].bytes for _ in range(3))
        done.set()

    with graphtrace.trace():
        threading.Thread(target=look).start()
        while not done.is_set():
            modules[f"m{len(modules) % 5000}"] = torch.nn.Identity()
            modules["m0"](torch.ones(8).sin())
        assert found == [kept[0].nbytes] * 3 and graphtrace.tag(torch.ones(1))

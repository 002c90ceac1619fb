"""`graphtrace run` behaves as `python` does, and needs nothing of the script."""

import signal
import subprocess
import sys

import pytest

from tests.support.helpers import cli, first_paths, python, report_of, run_and_report, write

LIKE_PYTHON = {
    "surroundings": "import sys\nprint(sys.argv, sys.path[0], __name__, __file__, dir())",
    "exit code": "raise SystemExit(5)",
    "exit message": "raise SystemExit('stopped')",
    "traceback": "def fail():\n    raise KeyError('x')\nfail()",
    "syntax error": "def (",
    "pickled class": "import pickle\nclass A: pass\nprint(type(pickle.loads(pickle.dumps(A()))))",
    "spawn": "import multiprocessing as m\ndef f(x): return -x\nif __name__ == '__main__':\n"
    "    with m.get_context('spawn').Pool(1) as pool: print(pool.map(f, [1]))",
    "late thread": "import threading\nthreading.Timer(0.2, print, ['late']).start()",
    "BOM and CRLF": "\ufeffprint('é')\r\nprint(2)\r\n",
}


@pytest.mark.parametrize("case", LIKE_PYTHON)
@pytest.mark.parametrize("start", [["my código/train.py"], ["-m", "my código.train"]], ids=" ".join)
def test_like_python(tmp_path, case, start):
    write(tmp_path, LIKE_PYTHON[case], "my código/train.py")
    words = [*start, "-o", "x y", "--help", "--", "-m"]
    plain, ours = python(*words, cwd=tmp_path), cli("run", *words, cwd=tmp_path)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    kept = [line for line in ours.stderr.splitlines() if not line.startswith("graphtrace:")]
    assert kept == plain.stderr.splitlines()


EVALUATION = """
import sys, time, torch
def main():
    model, scores = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Tanh()), []
    for _ in range(30):
        scores.append(model(torch.randn(256, 64)).mean())
    {ending}
main()
"""


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 3), ("sys.exit(0)", 3), ("sys.exit(4)", 4), ("1 / 0", 1)]
)
def test_a_local_of_main_with_no_steps(tmp_path, ending, status):
    result, report = run_and_report(tmp_path, EVALUATION.format(ending=ending), "--fail-on-leak")
    assert (result.returncode, result.stdout) == (status, "")
    (leak,) = report["leaks"]
    assert (leak["paths"], leak["kept_at"]["line"]) == (["train.main().scores[*]"], 6)
    assert leak["bytes"] == 30 * (256 * 4 * (64 + 512) + 4)
    assert "Leak 1 of 1" in result.stderr and "\x1b" not in result.stderr


def test_nodes_alone_with_no_optimizer(tmp_path):
    _, report = run_and_report(
        tmp_path,
        """
        import torch
        def main():
            weight, total = torch.ones(8, requires_grad=True), 0
            for _ in range(100):
                loss = weight.sin().sum()
                loss.backward()
                total += loss
        main()
        """,
    )
    assert first_paths(report["leaks"]) == ["train.main().total"]


def test_ctrl_c(tmp_path):
    script = write(tmp_path, EVALUATION.format(ending="print(flush=True); time.sleep(99)"))
    command = [sys.executable, "-m", "graphtrace", "run", "-o", tmp_path, script]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A background job inherits SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGINT)
        stderr = job.communicate()[1].decode()
    assert job.returncode == -signal.SIGINT
    assert stderr.count("KeyboardInterrupt") == 1
    assert first_paths(report_of(tmp_path)["leaks"]) == ["train.main().scores[*]"]


HEALTHY = {
    "loading data, then training": """
        import torch
        data = [torch.randn(64, 64) for _ in range(500)]
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(30)))
        optimizer, losses = torch.optim.Adam(model.parameters()), []
        for batch in data[:60]:
            optimizer.zero_grad()
            loss = model(batch).mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    """,
    "one long forward pass": """
        import torch
        cell, state, outputs = torch.nn.GRUCell(64, 64), None, []
        for x in torch.randn(200, 32, 64):
            outputs.append(state := cell(x, state))
        torch.stack(outputs).sum().backward()
    """,
    "predictions gathered and joined": """
        import torch
        def predict():
            outputs = []
            for _ in range(100):
                outputs.append(torch.randn(256, 64))
            return torch.cat(outputs)
        predictions = predict()
    """,
    "evaluation under no_grad": """
        import torch
        model, total = torch.nn.Linear(64, 512), 0
        with torch.no_grad():
            for _ in range(200):
                total += model(torch.randn(256, 64)).mean()
    """,
}


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_scripts(tmp_path, case):
    result, report = run_and_report(tmp_path, HEALTHY[case], "--fail-on-leak")
    assert (result.returncode, report["leaks"]) == (0, []), result.stderr


@pytest.mark.slow
def test_a_hugging_face_evaluation_frees_what_it_says(tmp_path):
    result, report = run_and_report(
        tmp_path,
        """
        import atexit, torch, transformers
        from graphtrace.runtime.native.loader import extension
        config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=999)
        model, losses = transformers.GPT2LMHeadModel(config).eval(), []
        for _ in range(10):
            ids = torch.randint(999, (2, 32))
            outputs = model(ids, labels=ids)
            losses.append(outputs.loss)

        @atexit.register
        def measure():
            before = extension().live_bytes()
            losses.clear()
            print(before - extension().live_bytes())
        """,
    )
    (leak,) = report["leaks"]
    assert (leak["paths"], leak["bytes"]) == (["train.losses[*]"], int(result.stdout))
    assert (leak["origins"][0]["line"], leak["kept_at"]["line"]) == (8, 9)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "missing.py"], "missing.py: No such file"),
        (["run"], "name a script"),
        (["report", "."], "has no files of a watched job"),
        (["report", "missing"], "missing: No such file"),
        (["dump", "."], "no running job"),
    ],
)
def test_bad_input(tmp_path, words, message):
    result = cli(*words, cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1]


def test_importing_and_help_load_nothing_heavy():
    result = python("-X", "importtime", "-m", "graphtrace", "--help")
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "graphtrace.cli.run" in loaded and not {"torch", "numpy"} & loaded


@pytest.mark.skipif(sys.version_info < (3, 15), reason="the program is in Python 3.15")
def test_lazy_imports_and_frozen_dicts(tmp_path):
    source = """
        lazy import torch
        lazy import never_used
        model = torch.nn.Linear(256, 256)
        history = frozendict({**{name: []} for name in ("scores", "sizes")})
        for _ in range(100):
            history["scores"].append(model(torch.randn(256, 256)).tanh().sum())
    """
    result, report = run_and_report(tmp_path, source)
    assert first_paths(report["leaks"]) == ["train.history['scores'][*]"], result.stderr
    assert result.returncode == 0 and ".tanh().sum().detach())" in result.stderr


@pytest.mark.slow
def test_a_model_and_a_state_that_are_made_slowly_do_not_grow(tmp_path):
    source = """
        import time, torch
        make = torch.zeros_like
        torch.zeros_like = lambda *args, **more: time.sleep(0.05) or make(*args, **more)
        model = torch.nn.Sequential()
        for _ in range(48):
            model.append(torch.nn.Linear(1024, 1024, bias=False))
            time.sleep(0.05)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(1024)).sum().backward()
        optimizer.step()
    """
    result, report = run_and_report(tmp_path, source)
    assert report["leaks"] == report["growing"] == [] and "graphtrace:" not in result.stderr


TRAINER = """
import torch
def fit(task):
    task.itself = task if task.is_cyclic else None
    for _ in range(300):
        task.step()
    task.end_epoch()
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_cyclic", [False, True])
@pytest.mark.parametrize("at_the_end, leaks", [("self.scores.clear()", 0), ("pass", 1)])
def test_a_model_that_only_a_library_keeps(tmp_path, is_cyclic, at_the_end, leaks):
    write(tmp_path, TRAINER, "site-packages/trainer.py")
    source = f"""
        import time, torch, trainer
        class Task:
            def __init__(self):
                self.scores, self.is_cyclic = [], {is_cyclic}
                self.optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
            def step(self):
                self.scores.append(torch.ones(1 << 14))
                self.optimizer.step()
                time.sleep(0.005)
            def end_epoch(self):
                {at_the_end}
        trainer.fit(Task())
    """
    library = {"PYTHONPATH": str(tmp_path / "site-packages")}
    result, report = run_and_report(tmp_path, source, env=library)
    assert (result.returncode, len(report["leaks"])) == (0, leaks), result.stderr

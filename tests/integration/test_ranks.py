"""Many processes: torchrun, DataLoader workers, and the merged report."""

import json
import shutil

import pytest

from tests.support.helpers import cli, first_paths, python, report_of, run_and_report, write

TRAIN = """
import sys, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 1))
if sys.argv[1] == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    mesh = dist.init_device_mesh("cpu", (2,))
    from torch.distributed.fsdp import fully_shard
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
batches, logged = [], []
for _ in range(60):
    batches.append(torch.randn(128, 64))
    model(batches[-1]).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        logged.append(torch.ones(1 << 16))
dist.destroy_process_group()
"""


@pytest.fixture(scope="module", params=["ddp", "fsdp2"])
def finished_run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = ["-m", "graphtrace", "run", "-o", "out", write(folder, TRAIN), request.param]
    result = python(*torchrun, "--nproc-per-node=2", *run, cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder / "out"


@pytest.mark.slow
@pytest.mark.xdist_group("torchrun")
class TestTorchrun:
    def test_leaks_are_merged_by_fingerprint(self, finished_run):
        leaks = report_of(finished_run)["leaks"]
        found = [(leak["paths"][0], leak["ranks"]) for leak in leaks]
        assert found == [("train.logged[*]", [0]), ("train.batches[*]", [0, 1])]
        text = cli("report", finished_run).stdout
        assert "on rank 0 only" in text and "on all 2 ranks" in text

    def test_a_missing_rank_and_an_earlier_runs_files(self, finished_run, tmp_path):
        shutil.copytree(finished_run, tmp_path, dirs_exist_ok=True)
        (status,) = tmp_path.glob("rank1-*.status.json")
        earlier = {"started": 0, "launch": "another"}
        status.write_text(json.dumps(json.loads(status.read_text()) | earlier))
        report = report_of(tmp_path)
        assert [leak["ranks"] for leak in report["leaks"]] == [[0], [0]]
        assert "earlier runs" in report["notes"][0] and "rank 1" in report["notes"][1]

    def test_a_damaged_rank_does_not_hide_the_others(self, finished_run, tmp_path):
        shutil.copytree(finished_run, tmp_path, dirs_exist_ok=True)
        next(tmp_path.glob("rank1-*.report.json")).write_text("{")
        report = report_of(tmp_path)
        assert len(report["leaks"]) == 2 and "truncated or damaged" in report["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_leave_the_parents_files_alone(tmp_path, method):
    result, report = run_and_report(
        tmp_path,
        f"""
        import torch, graphtrace
        graphtrace.watch("inner")
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 200
            def __getitem__(self, index): return torch.ones(4096)
        if __name__ == "__main__":
            weight, kept = torch.nn.Parameter(torch.ones(1)), []
            optimizer = torch.optim.SGD([weight])
            for batch in torch.utils.data.DataLoader(
                Rows(), 4, num_workers=2, multiprocessing_context={method!r}
            ):
                kept.append(batch)
                optimizer.step()
        """,
    )
    assert result.returncode == 0, result.stderr
    assert first_paths(report["leaks"]) == ["train.kept[*]"]
    assert len(list(tmp_path.glob("*/*.status.json"))) == 2

"""Files and logs hold nothing that the job learnt at run time, and quote only code that ran."""

import zipfile

from tests.support.helpers import first_paths, run_and_report


def everything_in(folder):
    for path in folder.iterdir():
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())
        else:
            yield path.read_bytes()


def test_a_token_used_as_a_key(tmp_path):
    source = """
        import os, torch
        model = torch.nn.Linear(64, 64)
        sessions = {os.environ["TOKEN"]: {"scores": []}, int(os.environ["PIN"]): torch.ones(9999)}
        for _ in range(50):
            sessions[os.environ["TOKEN"]]["scores"].append(model(torch.randn(64, 64)).sin())
    """
    secrets = {"TOKEN": "hf_" + "q7" * 8, "PIN": "90817263"}
    result, report = run_and_report(tmp_path, source, env=secrets)
    assert first_paths(report["leaks"]) == ["train.sessions[*]['scores'][*]"]
    written = b"".join(everything_in(tmp_path / "out")) + result.stderr.encode()
    assert [each for each in secrets.values() if each.encode() in written] == []


def test_a_file_that_is_edited_during_the_run(tmp_path):
    source = """
        import pathlib, time, torch
        time.sleep(0.1)
        pathlib.Path(__file__).write_text("edited = 1\\n" * 20)
        model, kept = torch.nn.Linear(64, 64), []
        for _ in range(50):
            kept.append(model(torch.randn(64, 64)).sin())
    """
    result, report = run_and_report(tmp_path, source)
    assert report["leaks"][0]["origins"][0]["line"] == 7 and "edited = 1" not in result.stderr

"""Snapshot files: what they need, and how a bad one is refused."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import graphtrace
from graphtrace.snapshots import file
from tests.support.helpers import MIB, ROOT, cli, first_paths, python, report_of

RELEASED = ROOT / "tests" / "released"
SNAPSHOT = next(RELEASED.glob("v1/*.snapshot"))


def test_version_1_files_open_whole():
    snapshot = graphtrace.load(SNAPSHOT)
    stored = json.loads(next(RELEASED.glob("v1/*.report.json")).read_text())
    (leak,) = stored["leaks"]
    holder = snapshot.holders[0]
    assert (holder.paths, holder.bytes, holder.kept_at) == (
        leak["paths"],
        leak["bytes"],
        leak["kept_at"],
    )
    assert snapshot.saved[0].tag.line and snapshot.graphs
    (read,) = report_of(SNAPSHOT.parent)["leaks"]
    assert {key: read[key] for key in leak} == leak | {"ranks": [0]}


def test_version_2_files_open_whole():
    stored = json.loads(next(RELEASED.glob("v2/*.report.json")).read_text())
    snapshot, report = graphtrace.load(*RELEASED.glob("v2/*.snapshot")), report_of(RELEASED / "v2")
    (leak,), (read,) = stored["leaks"], report["leaks"]
    assert read == leak | {"ranks": [0], "processes": ["the main process"]}
    assert snapshot.freed_by(*leak["paths"]) == leak["bytes"]
    assert snapshot.report().peak == report["peak"] == stored["peak"]


@pytest.mark.parametrize("format", ["text", "json", "html", "memory-viz"])
def test_reading_needs_no_torch_and_no_compiler(tmp_path, format):
    source = shutil.copy(SNAPSHOT, tmp_path / "où est ça.snapshot")
    program = (
        "import sys; sys.modules['torch'] = None; from graphtrace.cli.main import main; main()"
    )
    words = ["report", source, "--format", format, "-o", tmp_path / "out"]
    result = python("-c", program, *words, env={"PATH": "", "GRAPHTRACE_CACHE": "/proc/none"})
    assert result.returncode == 0, result.stderr
    assert b"losses[*]" in (tmp_path / "out").read_bytes()


def test_a_file_is_private_and_holds_no_values(app, tmp_path):
    key, text, values = "long key" * 9, "a string" * 2, b"a tensor" * 2
    app.secret = {key: torch.tensor(list(values), dtype=torch.uint8), 1: text}
    graphtrace.snapshot().save(tmp_path / "file")
    with zipfile.ZipFile(tmp_path / "file") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not any(each in content for each in (key.encode(), text.encode(), values))
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_diff_on_the_command_line(app, tmp_path):
    app.kept = []
    for name in "ab":
        app.kept += [torch.ones(MIB // 4) for _ in range(2)]
        graphtrace.snapshot().save(tmp_path / name)
    result = cli("diff", tmp_path / "a", tmp_path / "b", "--format", "json")
    assert first_paths(json.loads(result.stdout)["leaks"]) == ["app.kept[*]"]


def rewritten(path, **changes):
    with zipfile.ZipFile(SNAPSHOT) as old, zipfile.ZipFile(path, "w") as new:
        header = json.loads(old.read(file.HEADER)) | changes
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == file.HEADER else old.read(name))


BAD_FILES = {
    "is not a graphtrace snapshot": lambda path: torch.save(torch.ones(1), path),
    "truncated or damaged": lambda path: path.write_bytes(SNAPSHOT.read_bytes()[:-99]),
    "version 99, newer than the version 2": lambda path: rewritten(path, version=99),
    "out of range": lambda path: rewritten(path, strings=[]),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_line(tmp_path, message):
    BAD_FILES[message](tmp_path / "file")
    result = cli("report", tmp_path / "file")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and message in line


def test_a_file_past_the_limit_is_refused_before_it_is_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "file", "w") as archive:
        archive.writestr(file.HEADER, "not even JSON")
        archive.infolist()[0].file_size = file.LARGEST_UNPACKED + 1
    with pytest.raises(graphtrace.FileFormatError, match="too large.*8 GiB"):
        graphtrace.load(tmp_path / "file")


@given(st.integers(0, SNAPSHOT.stat().st_size - 1), st.integers(1, 255))
def test_any_damaged_byte_is_refused_or_harmless(tmp_path, position, bits):
    content = bytearray(SNAPSHOT.read_bytes())
    content[position] ^= bits
    (tmp_path / "file").write_bytes(content)
    try:
        loaded = graphtrace.load(tmp_path / "file")
    except graphtrace.FileFormatError as error:
        assert "\n" not in str(error)
    else:
        assert str(loaded) == str(graphtrace.load(SNAPSHOT))


def test_a_report_never_replaces_its_input(tmp_path):
    source = shutil.copy(SNAPSHOT, tmp_path)
    assert "is the input" in cli("report", source, "-o", source).stderr
    assert Path(source).read_bytes() == SNAPSHOT.read_bytes()

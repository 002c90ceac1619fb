import pytest

from graphtrace.errors import GraphtraceError
from graphtrace.growth.ignore import Ignore
from graphtrace.model.settings import ignore_rules

PATH = "train.main().agent.memory['old'][*]"


@pytest.mark.parametrize(
    "rule", [PATH, "memory", "agent.memory", "*.memory*", "train.*", 'memory["old"]', "mem*"]
)
def test_rules_that_match(rule):
    assert Ignore([rule]).covers([PATH])


@pytest.mark.parametrize("rule", ["mem", "emory", "agent.buffer", "memory['new']"])
def test_rules_that_do_not(rule):
    assert not Ignore([rule]).covers([PATH])


def test_the_nearest_project_file_adds_its_rules(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes(
        b'\xef\xbb\xbf[tool.graphtrace]\r\nignore = ["b"]\r\n'
    )
    assert ignore_rules(["a"], tmp_path / "sub folder") == ["a", "b"]


@pytest.mark.parametrize("text", ['ignore = "b"', 'ignored = ["b"]', "ignore = ["])
def test_a_bad_project_file_is_named(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(f"[tool.graphtrace]\n{text}")
    with pytest.raises(GraphtraceError, match="pyproject.toml"):
        ignore_rules([], tmp_path)

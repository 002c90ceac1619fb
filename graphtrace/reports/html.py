"""The report as one page that needs no network, and as a fragment for notebooks."""

import base64
import functools
import importlib.util
import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphtrace.errors import GraphtraceError
from graphtrace.model import units
from graphtrace.model.places import location
from graphtrace.reports import peaks, wording
from graphtrace.reports.style import printable
from graphtrace.reports.wording import Report

if TYPE_CHECKING:
    import jinja2

MOST_CURVES, MOST_CARDS = 16, 50
PATH_PART = re.compile(r"\.?[^.\[]+|\[[^\]]*\]")


def render_page(report: Report) -> str:
    return _template("page.html").render(report=report, charts=_charts(report), plotly=_plotly())


def render_fragment(report: Report) -> str:
    """No scripts: notebooks strip them."""
    return _template("fragment.html").render(report=report)


@functools.cache
def _template(name: str) -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(
        wording=wording, peaks=peaks, location=location, MOST_CARDS=MOST_CARDS
    )
    environment.filters.update(size=units.size, quoted=lambda text: text.split("`"))
    return environment.get_template(name)


@functools.cache
def _plotly() -> str:
    """Compressed, since the library alone is nearly 5 MB. The browser unpacks it."""
    spec = importlib.util.find_spec("plotly")
    if not spec or not spec.origin:
        raise GraphtraceError("the HTML report needs: pip install plotly")
    script = Path(spec.origin).with_name("package_data") / "plotly.min.js"
    return base64.b64encode(zlib.compress(script.read_bytes(), 3)).decode()


def _charts(report: Report) -> dict[str, Any]:
    largest = sorted(report.processes, key=lambda each: -sum(each.live_bytes.values()))
    curves = [(each.name, each.timeline) for each in largest[:MOST_CURVES]]
    leaking = {leak.paths[0] for leak in report.leaks}
    return {
        "curves": curves if len(curves) > 1 else [("live", report.timeline)],
        "trees": {
            "holder": [
                (_parts(h.paths[0]), h.bytes + h.shared_bytes, h.paths[0] in leaking)
                for h in report.holders
            ],
            "module": [(row.module.split("."), row.bytes) for row in report.by_module],
            "line": [
                (
                    [Path(row.file).name or "no Python stack", f"{row.line}: {row.code}"],
                    row.bytes,
                )
                for row in report.by_line[:300]
            ],
        },
    }


def _parts(path: str) -> list[str]:
    return [path] if " " in path.partition("[")[0] else PATH_PART.findall(path)

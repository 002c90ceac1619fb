"""Each result as one page that needs no network, and a report as a fragment for notebooks."""

import base64
import functools
import importlib.util
import time
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphtrace.errors import GraphtraceError
from graphtrace.model import units
from graphtrace.model.places import location
from graphtrace.model.records import to_json
from graphtrace.reports import charts, host, peaks, wording
from graphtrace.reports.style import printable
from graphtrace.reports.wording import Report

if TYPE_CHECKING:
    import jinja2

MOST_CARDS = 50


def render_page(
    name: str, verdict: str, is_bad: bool, drawn: charts.Charts, notes: list[str], **fields: Any
) -> str:
    """`name` is of a template that extends page.html. `time` is when its subject ran."""
    date = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(fields.pop("time", None) or None))
    return _template(name).render(
        **{"verdict": verdict, "is_bad": is_bad, "notes": notes, "date": date},
        **{"charts": drawn, "charts_json": to_json(drawn), "plotly": _plotly, **fields},
    )


def render_report(report: Report) -> str:
    is_bad = bool(report.leaks or report.out_of_memory or report.unwatched)
    is_bad |= bool(report.host and host.is_urgent(report.host))
    drawn, when = charts.of_report(report), report.host.time if report.host else None
    return render_page(
        "report.html", _opening(report), is_bad, drawn, report.notes, report=report, time=when
    )


def _opening(report: Report) -> str:
    """The verdict, as one sentence."""
    if report.out_of_memory:
        return (
            f"Out of memory on {report.out_of_memory.device}: {peaks.cause(report.out_of_memory)}"
        )
    if report.leaks:
        first, others = report.leaks[0], len(report.leaks) - 1
        more = f", and {units.counted(others, 'other leak')} {'is' if others == 1 else 'are'} below"
        return f"Memory leaks: `{first.paths[0]}` {wording.holds(first)}{more * bool(others)}."
    if report.host and report.host.was_killed:
        return "The kernel killed the job for lack of host memory."
    if report.host and report.host.shm_ran_out:
        return "The job ran out of shared memory."
    if report.measured is None:
        return f"One snapshot, with {wording.by_device(report.live_bytes) or 'no tensors'}."
    if report.unwatched:
        return f"No leak was found over {report.measured}, but part of the job was not watched."
    if report.growing:
        first = report.growing[0]
        why = wording.REASONS[first.reason_code]
        return f"No leak was found over {report.measured}. `{first.paths[0]}` grows, and {why}."
    return f"The job is healthy: no leak was found over {report.measured}."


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
        wording=wording,
        peaks=peaks,
        host=host,
        drawn=charts,
        location=location,
        MOST_CARDS=MOST_CARDS,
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

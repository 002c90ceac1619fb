"""The sentences and rows for host memory."""

from graphtrace.advice.host import CACHES, MEMRAY, TRIM
from graphtrace.model import units
from graphtrace.model.host import Cause, Host
from graphtrace.reports.style import Page

LABELS = {
    Cause.TENSORS: "tensors and graphs",
    Cause.ARRAYS: "arrays and buffers",
    Cause.OBJECTS: "Python objects",
    Cause.FIGURES: "matplotlib figures",
    Cause.MAPPED_FILES: "mapped files",
    Cause.COPY_ON_WRITE: "copy-on-write in forked workers",
    Cause.SHARED: "shared memory",
    Cause.PINNED: "pinned memory",
    Cause.FREED: "freed, and kept by malloc",
    Cause.NATIVE: "native code",
    Cause.LIBRARIES: "code of libraries",
    Cause.UNEXAMINED: "not seen by any capture",
}
NOTABLE_BYTES, NOTABLE_SHARE, SMALL_SHARE = 64 << 20, 0.1, 0.02
NOISE = 4 << 20
MOST_PATHS, MOST_PROCESSES = 2, 4
# These are explained elsewhere in a report, or grow in the first steps of every job.
USUAL = (Cause.TENSORS, Cause.FREED, Cause.LIBRARIES)


def is_urgent(host: Host) -> bool:
    return host.was_killed or host.shm_ran_out


def _is_much(size: int, host: Host) -> bool:
    return size >= max(NOTABLE_BYTES, NOTABLE_SHARE * host.bytes)


def is_notable(host: Host) -> bool:
    growth = sum(each.growth for each in host.causes if each.cause not in USUAL)
    return is_urgent(host) or _is_much(growth, host) or _is_much(host.trimmable, host)


def summary(host: Host) -> str:
    many = f" in {len(host.processes):,} processes" * (len(host.processes) > 1)
    grown = f", {units.size(host.growth)} of it since the start" * (host.growth >= NOISE)
    return f"Host memory: {units.size(host.bytes)}{many}{grown}."


def trouble(host: Host) -> list[str]:
    killed = "The kernel killed the job for lack of host memory. Its memory was then:"
    shm = (
        f"/dev/shm, where DataLoader workers put their batches, has {units.size(host.shm_bytes)} "
        "and ran out. Make it larger (docker run --shm-size=8g), or lower num_workers, "
        "prefetch_factor or the batch size."
    )
    return [shm] * host.shm_ran_out + [killed] * host.was_killed


def change(size: int) -> str:
    return "" if abs(size) < NOISE else f"{'+' * (size > 0)}{units.size(size)}"


def cause_rows(host: Host, least_share: float = 0) -> list[list[str]]:
    return [
        [units.size(e.bytes), change(e.growth), LABELS[e.cause], ", ".join(e.paths[:MOST_PATHS])]
        for e in host.causes
        if e.bytes >= least_share * host.bytes
    ]


def remarks(host: Host) -> list[str]:
    sizes = {each.cause: each.growth for each in host.causes}
    found = []
    if _is_much(host.trimmable, host):
        found.append(
            f"malloc keeps {units.size(host.trimmable)} that the job has freed and does not use "
            f"again. That is no leak. To give it back, call {TRIM} after freeing it."
        )
    if _is_much(sizes.get(Cause.MAPPED_FILES, 0), host):
        found.append("The kernel can take the pages of mapped files back.")
    found += [CACHES[each] for each in host.caches]
    if _is_much(sizes.get(Cause.NATIVE, 0), host):
        found.append(f"For native memory, {MEMRAY}")
    return found


def write(page: Page, host: Host) -> None:
    page.gap()
    for line in trouble(host):
        page.paragraph(line, indent=0, style="bad")
    page.line((summary(host), "title"))
    page.table(cause_rows(host, SMALL_SHARE), (0, 1))
    if len(host.processes) > 1:
        largest = (f"{e.name} {units.size(e.bytes)}" for e in host.processes[:MOST_PROCESSES])
        more = ", …" * (len(host.processes) > MOST_PROCESSES)
        page.paragraph(f"By process: {', '.join(largest)}{more}")
    for remark in remarks(host):
        page.paragraph(remark)
    page.gap()

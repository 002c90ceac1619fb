"""Advice for host memory that is no tensor's. Containers that pile up have the common rules."""

from graphtrace.advice.case import Advice, Case
from graphtrace.model.host import Cache, Cause
from graphtrace.model.verdict import Reason

CACHES = {
    Cache.ONEDNN: "oneDNN keeps a kernel for each shape that a CPU convolution or LSTM has had: "
    "pad inputs to a few shapes, or set both ONEDNN_PRIMITIVE_CACHE_CAPACITY and "
    "LRU_CACHE_CAPACITY to 16.",
    Cache.COMPILED_GRAPHS: "torch.compile keeps each graph that it has compiled: TORCH_LOGS="
    "recompiles says why it compiles again, and torch.compiler.reset() drops them.",
}
MEMRAY = "`memray run --native` shows which library allocates it."
TRIM = 'ctypes.CDLL("libc.so.6").malloc_trim(0)'


def open_figures(case: Case) -> Advice | None:
    if case.kind != Cause.FIGURES or not case.reference.passes("figs"):
        return None
    return Advice(
        "pyplot keeps every figure that it has made, with its pixels, until it is closed.",
        "call plt.close(fig), or plt.close(), once the figure is saved or logged.",
    )


def mapped_file(case: Case) -> Advice | None:
    if case.kind != Cause.MAPPED_FILES:
        return None
    return Advice(
        f"{case.name} maps {case.capacity} of a file, and each page that is read stays resident. "
        "The kernel can take these pages back whenever it needs the memory.",
        "none is needed, unless something limits the job's resident size. Then map the file anew "
        "for each batch.",
    )


def made_in_advance(case: Case) -> Advice | None:
    if case.reason != Reason.FILLS_BUFFER:
        return None
    return Advice(f"{case.name} takes memory as it is written, up to {case.capacity}.")


def copied_by_workers(case: Case) -> Advice | None:
    if case.reason != Reason.COPIED_BY_WORKERS:
        return None
    owner, name = case.reference.owner_type, case.reference.name
    return Advice(
        f"{f'`{owner}.{name}`' if owner else case.name} is many Python objects. Reading one "
        "writes its reference count, so copy-on-write gives each forked worker its own copy of "
        "all that it reads.",
        "keep it in NumPy arrays or tensors, one for each field, with no dtype=object. Strings "
        "fit in np.array(strings, dtype='S'), and other items can be pickled into one array.",
    )


def native_memory(case: Case) -> Advice | None:
    if case.kind != Cause.NATIVE:
        return None
    return Advice(
        "No Python object has this memory: C or C++ code has allocated it.",
        " ".join(
            [*(CACHES[each] for each in case.caches), "Otherwise, " * bool(case.caches) + MEMRAY]
        ),
    )


RULES = (open_figures, mapped_file, made_in_advance, copied_by_workers, native_memory)

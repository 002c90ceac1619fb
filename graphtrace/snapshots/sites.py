"""Where in the program an allocation or a node was made."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from graphtrace.model.authors import Author
from graphtrace.model.places import Frame
from graphtrace.model.records import Record
from graphtrace.snapshots.schema import PHASES, SEQUENCE_BITS, Frames, SiteRows


@dataclass(frozen=True)
class Tag(Record):
    """What tracing knows of one allocation.

    `file` and `line` are the innermost frame of your own code. For an allocation that a built-in
    node makes in backward they are that node's forward line, and `stack` has the backward() call.
    """

    op: str | None
    file: str | None
    line: int | None
    module: str | None
    phase: str
    step: int
    node: tuple[int, int] | None
    stack: tuple[Frame, ...] = field(repr=False)
    forward_stack: tuple[Frame, ...] = field(repr=False)


def own_frame(stack: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame of the user's code, or else of a library that is not torch."""
    return min(stack, key=lambda frame: frame.author, default=None)


def builds_module(stack: tuple[Frame, ...]) -> bool:
    """Whether torch is making, moving or sharding a module's weights."""
    return any(
        ("/torch/nn/modules/" in f.file and f.function.endswith((".__init__", "._apply")))
        or ("/fsdp/" in f.file and f.function.endswith("_init_sharded_param"))
        for f in stack
    )


def node_pair(key: int) -> tuple[int, int] | None:
    return divmod(key, 1 << SEQUENCE_BITS) if key else None


class Sites:
    def __init__(self, strings: list[str], frames: Frames, rows: SiteRows) -> None:
        self.strings, self.frames, self.rows = strings, frames, rows
        self._stacks: dict[int, tuple[Frame, ...]] = {}

    def stack(self, site: int) -> tuple[Frame, ...]:
        """Innermost first, without graphtrace's own frames."""
        if site < 0 or not self.rows.depth[site]:
            return ()
        first = int(self.rows.first_frame[site])
        if first not in self._stacks:
            frames, span = self.frames, slice(first, first + self.rows.depth[site])
            columns = (frames.file, frames.line, frames.function, frames.author)
            self._stacks[first] = tuple(
                Frame(self.strings[file], line, self.strings[function], author)
                for file, line, function, author in zip(
                    *(column[span].tolist() for column in columns), strict=True
                )
                if author != Author.OURSELVES
            )
        return self._stacks[first]

    def forward_stack(self, site: int) -> tuple[Frame, ...]:
        return self.stack(int(self.rows.forward[site])) if site >= 0 else ()

    def origin_stack(self, site: int) -> tuple[Frame, ...]:
        """CUDA's backward thread has no Python stack, so its node's forward stack stands in."""
        stack, forward = self.stack(site), self.forward_stack(site)
        mine, theirs = own_frame(stack), own_frame(forward)
        return forward if theirs and (not mine or theirs.author < mine.author) else stack

    def origin(self, site: int) -> Frame | None:
        return own_frame(self.origin_stack(site))

    def op(self, site: int) -> str | None:
        if name := self.strings[int(self.rows.op[site])]:
            return name
        compiled = any("/torchinductor_" in frame.file for frame in self.stack(site))
        return "compiled graph" if compiled else None

    def module(self, site: int) -> str | None:
        return self.strings[self.rows.module[self._in_forward(site)]] or None

    def module_class(self, site: int) -> str | None:
        return self.strings[self.rows.module_class[self._in_forward(site)]] or None

    def _in_forward(self, site: int) -> int:
        return site if self.rows.forward[site] < 0 else int(self.rows.forward[site])

    def by_device_and_phase(self) -> dict[str, dict[str, int]]:
        rows, found = self.rows, defaultdict[str, Counter[str]](Counter)
        for device, phase, size in zip(
            rows.device.tolist(), rows.phase.tolist(), rows.live_bytes.tolist(), strict=True
        ):
            if size:
                found[self.strings[device]][PHASES[phase]] += size
        return {device: dict(phases) for device, phases in found.items()}

    def tag(self, site: int, step: int, node: int) -> Tag | None:
        if site < 0:
            return None
        stack, forward = self.stack(site), self.forward_stack(site)
        # Frames beyond the engine's are the caller of backward(), not code that backward runs.
        functions = [frame.function for frame in stack] + ["_engine_run_backward"]
        frame = own_frame(stack[: functions.index("_engine_run_backward")])
        if not frame or frame.author != Author.USER:
            frame = own_frame(forward) or own_frame(stack)
        file, line = frame[:2] if frame else (None, None)
        phase = PHASES[self.rows.phase[site]]
        return Tag(
            self.op(site),
            file,
            line,
            self.module(site),
            phase,
            step,
            node_pair(node),
            stack,
            forward,
        )

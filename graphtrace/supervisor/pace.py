"""When the supervisor asks for a capture. The job itself sees to piles, exits and failures."""

from dataclasses import dataclass

from graphtrace.model.messages import Facts, Wish

FIRST_TENSOR_RISE, FIRST_HOST_RISE, FIRST_WORKER_RISE = 1 << 20, 2 << 20, 16 << 20
FIRST_WORKER_HOST_RISE, LARGEST_RISE = 64 << 20, 256 << 20
WINDOW_SECONDS, LONGEST_WINDOW_SECONDS = 1.0, 60.0
FIRST_FOLLOW_UP, LONGEST_FOLLOW_UP = 1.5, 600.0
SECONDS_BETWEEN_SAMPLES = 2.0
SECONDS_FOR_EACH_SITE, LONGEST_BETWEEN_LINES = 0.01, 30.0  # listing sites then costs under 0.1%


class Floor:
    """The least that a counter has been in each window. Each rise must be twice the last."""

    def __init__(self, first_rise: int) -> None:
        self._needed = first_rise
        self._mark: int | None = None
        self._least: int | None = None

    def note(self, value: int) -> None:
        self._least = value if self._least is None else min(self._least, value)

    def end_window(self) -> bool:
        """Whether it has risen."""
        least, self._least = self._least, None
        if least is None or self._mark is None or least < self._mark:
            self._mark = least
        elif least - self._mark >= self._needed:
            self._mark, self._needed = least, min(2 * self._needed, max(LARGEST_RISE, least // 4))
            return True
        return False

    def forget(self) -> None:
        self._mark = self._least = None


@dataclass(frozen=True)
class Suspicion:
    is_open: bool = False  # a verdict may yet be given or withdrawn
    needs_reads: bool = False


class Pace:
    def __init__(self, first: Facts) -> None:
        self._is_worker = first.identity.worker >= 0
        self._tensors = Floor(FIRST_WORKER_RISE if self._is_worker else FIRST_TENSOR_RISE)
        self._host = Floor(FIRST_WORKER_HOST_RISE if self._is_worker else FIRST_HOST_RISE)
        self._window_start = first
        self._suspicion, self._suspected_since = Suspicion(), first.time
        self._captured_at = self._started = first.time
        self._samples_due = self._lines_due = 0.0
        self._wants_capture = False

    def captured(self, time: float) -> None:
        self._captured_at, self._wants_capture = time, False
        self._tensors.forget()
        self._host.forget()

    def suspect(self, suspicion: Suspicion, time: float) -> None:
        if not self._suspicion.is_open:
            self._suspected_since = time
        self._suspicion = suspicion

    def listed_sites(self, count: int, time: float) -> None:
        self._lines_due = time + min(max(0.8, count * SECONDS_FOR_EACH_SITE), LONGEST_BETWEEN_LINES)

    def wishes(self, facts: Facts) -> Wish:
        self._wants_capture |= self._has_risen(facts) or self._is_follow_up_due(facts)
        wishes = Wish.CAPTURE if self._wants_capture else Wish(0)
        if self._suspicion.needs_reads and facts.time >= self._samples_due:
            self._samples_due = facts.time + SECONDS_BETWEEN_SAMPLES
            wishes |= Wish.SAMPLE_READS
        if facts.time >= self._lines_due and not self._is_worker:
            self._lines_due = facts.time + 1
            wishes |= Wish.LINES
        return wishes

    def _has_risen(self, facts: Facts) -> bool:
        start = self._window_start
        self._tensors.note(facts.floor)
        self._host.note(sum(facts.resident) - facts.live_on_cpu)  # pinned pages count as shared
        # A window shorter than a step would see only part of it.
        seconds, steps = facts.time - start.time, facts.step - start.step
        if seconds < (WINDOW_SECONDS if steps >= 2 or not facts.step else LONGEST_WINDOW_SECONDS):
            return False
        self._window_start = facts
        if facts.modules != start.modules:  # imports
            self._host.forget()
        return any([self._tensors.end_window(), self._host.end_window()])

    def _is_follow_up_due(self, facts: Facts) -> bool:
        """The gaps double. With no hooks in CUDA's allocator, no counter would ever rise."""
        if not self._suspicion.is_open and not facts.cuda_note:
            return False
        since = self._suspected_since if self._suspicion.is_open else self._started
        gap = min(max(FIRST_FOLLOW_UP, self._captured_at - since), LONGEST_FOLLOW_UP)
        return facts.time >= self._captured_at + gap

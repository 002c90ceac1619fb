"""The errors that graphtrace raises on purpose. Each message says what to do."""


class GraphtraceError(Exception):
    """The base of them all."""


class BuildError(GraphtraceError):
    """The extension cannot be built or loaded here."""


class FileFormatError(GraphtraceError, ValueError):
    """A file is not a snapshot that this version can read."""


class UnknownPathError(GraphtraceError, ValueError, KeyError):
    """A path names no reference in the snapshot."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class FitError(GraphtraceError):
    """fit() has no answer that it can stand by."""


class TrialFailed(FitError):
    """The program that fit() runs has failed, and not for lack of memory."""

    def __init__(self, n: int, output: str) -> None:
        super().__init__(f"the program failed at n = {n:,}:\n{output.strip()}")
        self.n, self.last_words = n, output.strip().rpartition("\n")[2]

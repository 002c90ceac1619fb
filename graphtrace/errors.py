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

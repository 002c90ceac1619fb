"""The only code that touches live objects: tracing and capture."""

"""Always-on tracing: notices growth and out-of-memory errors, and leaves files behind."""

"""The host memory of a process tree, by process and by cause."""

"""Snapshots as plain columns, the same in memory and on disk. Needs no torch."""

"""Whose code a file is. Mirrors csrc/support/authors.h, and is part of the file format."""

from enum import IntEnum


class Author(IntEnum):
    USER = 0
    LIBRARY = 1
    RUNTIME = 2  # torch and the standard library
    OURSELVES = 3

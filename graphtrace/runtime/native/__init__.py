"""Builds, caches and loads the C++ extension."""

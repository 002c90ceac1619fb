"""Paths, patterns, ownership and freeing in one captured heap."""

"""Turns holdings into findings: the chain, the lines, and the advice."""

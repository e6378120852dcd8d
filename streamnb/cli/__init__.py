"""Thin commands. Each imports what it needs when it runs, so `--help` never loads Numba."""

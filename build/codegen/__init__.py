"""Generators of the source files that are committed but not written by hand."""

"""Coding agents on a repository: a data file for each in `known/`, and their runs."""

"""Coding agents on a repository: a data file for each in `known/`, and their runs.

An agent is a detached job in a named sandbox. It writes its output and exit code to the guest's
disk, so it needs no client. The host records each step in `run.json` before it takes it, and a
later command goes on from there. Several attempts start from one snapshot, which is removed once
each has its own sandbox.
"""

"""Harnesses: programs on read-only disks, each with a manifest that says where it belongs."""

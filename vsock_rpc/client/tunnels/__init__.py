"""Byte streams to and from sockets in the guest."""

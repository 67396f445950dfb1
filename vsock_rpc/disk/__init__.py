"""Blocking work on the local disk that both ends of a transfer do alike."""

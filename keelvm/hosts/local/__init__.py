"""This machine as a host."""

from .handle import LocalHandle
from .host import LocalHost

__all__ = ["LocalHandle", "LocalHost"]

"""An environment for Harbor: `harbor run --env keelvm.integrations.harbor:KeelvmEnvironment`."""

from .environment import KeelvmEnvironment

__all__ = ["KeelvmEnvironment"]

"""The `zubov` synthesizer: the largest region of attraction."""

from dyncert.plugins.synthesizers.zubov.synthesizer import Zubov

__all__ = ["Zubov"]

"""Counterexample-guided synthesis for any certificate."""

from dyncert.plugins.synthesizers.cegis.synthesizer import Cegis

__all__ = ["Cegis"]

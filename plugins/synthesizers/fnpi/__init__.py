"""Formal neural policy iteration: near-optimal neural controllers, with a proof at each step."""

from dyncert.plugins.synthesizers.fnpi.synthesizer import Fnpi

__all__ = ["Fnpi"]

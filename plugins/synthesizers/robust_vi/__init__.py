"""Robust value iteration on the product of an abstraction with the formula's automaton."""

from dyncert.plugins.synthesizers.robust_vi.synthesizer import RobustVi

__all__ = ["RobustVi"]

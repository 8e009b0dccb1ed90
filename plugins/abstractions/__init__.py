"""Plugins that turn a stochastic system into an interval MDP."""

"""Plugins that turn a candidate into obligations and a theorem."""

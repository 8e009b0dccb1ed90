"""Plugins that decide obligations."""

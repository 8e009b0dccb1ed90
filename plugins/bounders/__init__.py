"""Plugins that enclose an expression over batches of boxes."""

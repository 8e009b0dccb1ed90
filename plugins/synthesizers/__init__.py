"""Plugins that produce a controller or a certificate, with its proof."""

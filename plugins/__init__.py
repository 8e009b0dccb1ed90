"""The built-in verifiers, bounders, certificates, abstractions, synthesizers and file formats."""

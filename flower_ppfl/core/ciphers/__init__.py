"""Encoding and encryption of a model, with no I/O."""

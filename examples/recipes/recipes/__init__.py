"""Algorithms that need only sums. Each recipe has a `client` and a `server`."""

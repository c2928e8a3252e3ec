"""Paillier: its keys, its arithmetic, and the cipher that puts every word under it."""

"""The Ring-LWE pad, and the hybrid cipher that is built on it."""

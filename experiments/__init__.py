"""The measurements behind the accuracy in docs/results.md. Run ``python -m experiments --help``."""

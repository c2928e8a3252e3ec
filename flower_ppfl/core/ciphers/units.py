"""Costs in words, for the log and the benchmark."""

_SIZE_UNITS = ("B", "kB", "MB", "GB", "TB")


def size_text(size: int) -> str:
    """Return bytes to three digits, in the unit that suits them."""
    rounded = int(float(f"{size:.3g}"))
    power = min((len(str(rounded)) - 1) // 3, len(_SIZE_UNITS) - 1)
    return f"{rounded / 1000**power:g} {_SIZE_UNITS[power]}"


def estimate_text(seconds: float) -> str:
    """Return a time no more exactly than an estimate deserves."""
    if seconds < 0.1:
        return "under 0.1 s"
    if seconds < 90:
        return f"about {seconds:.2g} s"
    minutes = seconds / 60
    return f"about {minutes:.2g} min" if minutes < 90 else f"about {minutes / 60:.1f} h"

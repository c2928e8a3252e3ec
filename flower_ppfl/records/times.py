"""Inside the package, a time is microseconds since 1970, in UTC."""

from datetime import UTC, datetime, timedelta

from flower_ppfl.errors import DataError

SECOND = 1_000_000
DAY = 86_400 * SECOND
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
EARLIEST = (datetime(1900, 1, 1, tzinfo=UTC) - _EPOCH) // _MICROSECOND
LATEST = (datetime(3000, 1, 1, tzinfo=UTC) - _EPOCH) // _MICROSECOND


def microseconds(moment: object) -> int:
    """Count a ``datetime`` or an ISO 8601 text, which is UTC unless it has an offset."""
    try:
        if isinstance(moment, str):
            moment = datetime.fromisoformat(moment)
    except ValueError:
        raise DataError(f"{moment!r} is not a time. Write it like 2025-01-31T08:00Z.") from None
    if not isinstance(moment, datetime):
        raise DataError(f"A time must be a datetime, not {type(moment).__name__}.")
    return (moment - (_NAIVE_EPOCH if moment.utcoffset() is None else _EPOCH)) // _MICROSECOND


def as_datetime(time: int) -> datetime:
    return _EPOCH + time * _MICROSECOND


def format_time(time: int) -> str:
    return f"{(_NAIVE_EPOCH + time * _MICROSECOND).isoformat()}Z"

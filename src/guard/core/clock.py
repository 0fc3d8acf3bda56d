"""Timestamps for records. Limits and durations use the monotonic clock, never these."""

from datetime import UTC, datetime


def stamp(epoch_s: float | None = None) -> str:
    """That moment, or now, as ISO 8601 in UTC."""
    moment = datetime.now(UTC) if epoch_s is None else datetime.fromtimestamp(epoch_s, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def epoch_s(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def age_s(stamp: str) -> float:
    """Seconds since `stamp`, and 0 if the clock has since been set back past it."""
    return max(0.0, datetime.now(UTC).timestamp() - epoch_s(stamp))


def epoch_ns(stamp: str) -> int:
    """A timestamp in nanoseconds, for comparing with `st_mtime_ns`."""
    return round(epoch_s(stamp) * 1000) * 10**6


def stamp_of_ns(time_ns: int) -> str:
    """A file's `st_mtime_ns` as a timestamp, rounded down."""
    return stamp(time_ns // 10**6 / 1000)

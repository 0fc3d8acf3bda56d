"""Sizes, durations and temperatures, as people type and read them."""

import re

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_NUMBER = r"(\d{1,20}(?:\.\d*)?|\.\d+)"
_SIZES = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    )
    for name in names.split()
}


def parse_size(text: str) -> int:
    """Bytes in `8G`, `8 GiB` or `8gb`. Units are binary, and a bare number is refused."""
    typed = text.strip().lower()
    if re.fullmatch(_NUMBER, typed):
        raise ValueError(f"{text!r} has no unit; write a size like {typed}G or {typed}M")
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])i?b?|b)", typed)
    if not match:
        raise ValueError(f"{text!r} is not a size; write one like 512M or 8G")
    return round(float(match[1]) * _SIZES[match[2] or ""])


def parse_percent(text: str) -> float:
    """The fraction that `80%` stands for."""
    match = re.fullmatch(rf"{_NUMBER}\s*%", text.strip())
    if not match or not 0 < float(match[1]) <= 100:
        raise ValueError(f"{text!r} is not a percentage above 0% and at most 100%")
    return float(match[1]) / 100


def parse_duration(text: str) -> float:
    """Seconds in `90`, `90s` or `1h30m`."""
    typed = text.strip().lower()
    if re.fullmatch(_NUMBER, typed):
        return float(typed)
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    parts = re.findall(part, typed)
    if not re.fullmatch(f"(?:{part})+", typed) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration; write one like 90s, 20m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def parse_temperature(text: str) -> float:
    """Degrees Celsius in `82`, `82C` or `82 °C`."""
    match = re.fullmatch(rf"{_NUMBER}\s*+°?\s*c?", text.strip().lower())
    if not match or not 0 < float(match[1]) <= 125:
        raise ValueError(f"{text!r} is not a temperature between 1 and 125 °C")
    return float(match[1])


def format_size(size_bytes: float) -> str:
    """`12.1 GiB`, `256 MiB`, `17 B`."""
    for name, unit in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size_bytes) >= unit:
            value = size_bytes / unit
            return f"{value:.0f} {name}" if abs(value) >= 100 else f"{value:.3g} {name}"
    return f"{size_bytes:.0f} B"


def format_duration(seconds: float) -> str:
    """The two largest units: `2 h 14 min`, `3 min`, `4.2 s`."""
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    whole = round(seconds)
    for name, unit, lesser_name, lesser in (
        ("d", 86400, "h", 3600),
        ("h", 3600, "min", 60),
        ("min", 60, "s", 1),
    ):
        if whole >= unit:
            rest = whole % unit // lesser
            return f"{whole // unit} {name}" + (f" {rest} {lesser_name}" if rest else "")
    return f"{whole} s"

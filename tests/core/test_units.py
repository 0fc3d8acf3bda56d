import pytest

from guard.core import units
from guard.core.units import GIB, MIB


@pytest.mark.parametrize("typed", ["8G", "8g", "8 GiB", "8gb", " 8 Gi ", "8192M", "8.0G", "8.G"])
def test_a_size_is_binary_however_it_is_typed(typed):
    assert units.parse_size(typed) == 8 * GIB


@pytest.mark.parametrize("typed", ["8", "", "G", "-8G", "8X", "1,5G", "1e3G", "infG", "8G8"])
def test_what_is_not_clearly_a_size_is_refused(typed):
    with pytest.raises(ValueError, match=r"no unit|not a size"):
        units.parse_size(typed)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("90", 90), ("90s", 90), ("1h30m", 5400), ("1 H 30 min", 5400), (".5d", 43200)],
)
def test_durations(typed, seconds):
    assert units.parse_duration(typed) == seconds


@pytest.mark.parametrize("typed", ["1h30", "1:30", "-5", "nan", "3 months", ""])
def test_what_is_not_clearly_a_duration_is_refused(typed):
    with pytest.raises(ValueError, match="not a duration"):
        units.parse_duration(typed)


def test_sizes_and_durations_read_well():
    sizes = [17, 256 * MIB, 12.14 * GIB, 12 * GIB]
    assert [*map(units.format_size, sizes)] == ["17 B", "256 MiB", "12.1 GiB", "12 GiB"]
    seconds = [4.21, 59.7, 180, 8040, 90000]
    expected = ["4.2 s", "1 min", "3 min", "2 h 14 min", "1 d 1 h"]
    assert [*map(units.format_duration, seconds)] == expected

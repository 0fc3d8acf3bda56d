import io
import pickle

import pytest

from guard.formats.base import Unchecked
from guard.formats.values import read_values


def test_long_values_are_told_apart_by_their_digests():
    def values(letter):
        data = pickle.dumps({"text": letter * 5000, "blob": letter.encode(), "step": 3})
        return read_values(io.BytesIO(data), {}).values

    a, b = values("a"), values("b")
    assert [name for name in a if a[name] != b[name]] == ["text", "blob"]


@pytest.mark.slow
def test_a_small_pickle_of_endlessly_shared_parts_is_given_up_on():
    shared = []
    for _ in range(60):
        shared = [shared, shared]
    with pytest.raises(Unchecked, match="limit"):
        read_values(io.BytesIO(pickle.dumps(shared)), {})

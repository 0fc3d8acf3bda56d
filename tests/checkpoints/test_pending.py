import pytest

from guard.checkpoints.grouping import DiskState, FileStamp
from guard.checkpoints.pending import PendingSave
from guard.core.units import GIB, KIB


@pytest.mark.parametrize(
    ("name", "size_bytes", "age_s", "idle_s", "under_way"),
    [
        pytest.param("", 20 * GIB, 300, 2, True, id="a large save"),
        pytest.param("", GIB, 20, 15, False, id="a dataset held open"),
        pytest.param("", 500 * KIB, 120, 0, False, id="a log that grows slowly"),
        pytest.param("", 500 * GIB, 3600, 0, False, id="a dump that never ends"),
        pytest.param("model.pt", GIB, 20, 15, True, id="a folder between two files"),
        pytest.param("model.pt", GIB, 50, 45, False, id="an abandoned folder"),
    ],
)
def test_a_save_does_not_stay_under_way_for_ever(name, size_bytes, age_s, idle_s, under_way):
    on_disk = DiskState({name: FileStamp(1, size_bytes, 0)}, 0)
    save = PendingSave(on_disk=on_disk, first_seen_s=0, changed_s=age_s - idle_s)
    assert save.is_under_way(age_s) == under_way

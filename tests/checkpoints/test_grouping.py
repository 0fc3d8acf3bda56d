import os

import pytest

from guard.checkpoints.grouping import CheckpointKey, Grouping
from guard.checkpoints.health import HealthCheck
from guard.checkpoints.validate import check
from guard.runs.records import Search
from guard.runs.run import RunFolder

from support.checkpoint_files import write_torch

ZERO = "bf16_zero_pp_rank_{}_mp_rank_0{}_optim_states.pt"


def validated(folder, world_size, began_ns=0, group=()):
    grouping = Grouping(Search(group=list(group)))
    key = grouping.key_of_file(str(min(folder.iterdir()))) if group else CheckpointKey(str(folder))
    return check(
        key, grouping.stat(key), began_ns, HealthCheck(RunFolder(folder.parent)), world_size
    )


@pytest.mark.parametrize(
    "parts",
    [
        [f"model_rank{n}.pt" for n in range(4)],
        [f"rank_{n:02}/shard-{n}.pt" for n in range(4)],
        [f"rng_state_{n}.pth" for n in range(4)],
        [f"model_world_size_4_rank_{n}.pt" for n in range(4)],
        [ZERO.format(n, 0) for n in range(4)],
        [ZERO.format(n // 2, n % 2) for n in range(4)],
    ],
)
def test_a_folder_is_whole_only_with_every_ranks_part(tmp_path, parts):
    folder = tmp_path / "checkpoint-5"
    for name in parts[:-1]:
        write_torch(folder / name)
    assert "from 3 of the 4 ranks" in validated(folder, 4).problem
    last = write_torch(folder / parts[-1])
    assert validated(folder, 4).state == "intact"
    os.truncate(last, last.stat().st_size // 2)
    assert validated(folder, 4).state == "torn"


@pytest.mark.parametrize(
    "name",
    [
        "mp_rank_00_model_states.pt",
        "mp_rank_00/model.pt",
        "lora_rank2.pt",
        "rank64.pt",
        "part_0.pt",
    ],
)
def test_a_number_that_does_not_count_ranks_asks_for_no_other_parts(tmp_path, name):
    write_torch(tmp_path / "checkpoint-5" / name)
    assert validated(tmp_path / "checkpoint-5", 4).state == "intact"


def test_a_group_that_is_overwritten_in_place_is_torn_until_every_rank_has_done_so(tmp_path):
    write_torch(tmp_path / "shard_0.pt", step=2)
    assert "1 of the 2 ranks" in validated(tmp_path, 2, group=["shard*"]).problem
    os.utime(write_torch(tmp_path / "shard_1.pt", step=1), ns=(1, 1))
    assert "shard_1.pt is left from" in validated(tmp_path, 2, 2, ["shard*"]).problem
    assert "different steps, 1 and 2" in validated(tmp_path, 2, 0, ["shard*"]).problem
    write_torch(tmp_path / "shard_1.pt", step=2)
    assert validated(tmp_path, 2, 2, ["shard*"]).state == "intact"

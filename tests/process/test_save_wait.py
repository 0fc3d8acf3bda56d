"""When a wait for a save ends, for made-up timelines of writes."""

import hashlib
import math

import pytest

from guard.process.save_wait import FileState, Look, SaveWait, before_signal

STOP_AT_S = 100.0


def look_at(writes, now_s):
    """`writes` are (path, opened, closed, bytes a second)."""
    files, writers = {}, {}
    for path, opened_s, closed_s, rate in sorted(writes, key=lambda write: write[1]):
        if opened_s <= now_s:
            changed_s = min(now_s, closed_s) if rate else opened_s
            files[path] = FileState(int((changed_s - opened_s) * rate), changed_s)
            writers |= {path: 1} if now_s < closed_s else {}
    return Look(writers, files, now_s)


def end_of_wait(writes, *, paused_s=0.0, cpu_share=1.0, is_unfinished=False, logs=None, globs=()):
    wait = SaveWait(STOP_AT_S, before_signal(20.0), set() if logs is None else logs, globs)
    wait.look_back(look_at(writes, STOP_AT_S), paused_s, cpu_share)
    for tick in range(20_000):
        now_s = STOP_AT_S + tick / 20
        wait.observe(look_at(writes, now_s), now_s)
        if not wait.is_under_way(now_s, is_unfinished=is_unfinished):
            return now_s
    return math.inf


def in_turn(paths, first_s, write_s=0.2, gap_s=1.0):
    starts = (first_s + index * (write_s + gap_s) for index in range(len(paths)))
    return [(path, at_s, at_s + write_s, 1e4) for path, at_s in zip(paths, starts, strict=True)]


def test_an_old_save_is_not_waited_for_unless_the_tree_could_not_run_since():
    writes = [("/o/model.pt", 89, 90, 1e4)]
    assert end_of_wait(writes) == STOP_AT_S
    assert end_of_wait(writes, paused_s=9) == pytest.approx(102, abs=0.1)
    assert end_of_wait(writes, cpu_share=0.1) == pytest.approx(102, abs=0.1)


@pytest.mark.parametrize(
    "paths",
    [
        ["/o/model.pt", "/o/optimizer.pt", "/o/ema.pt"],
        ["/o/model.pt.tmp", "/o/model.pt", "/o/best.pt"],
        [f"/o/model-0000{n}-of-00004.safetensors" for n in range(1, 5)],
        [f"/o/step5_rank{n}.pt" for n in range(4)],
        [f"/o/shard_{n}.pt" for n in range(8)],
        [f"/o/shard_{n}.pt{draft}" for n in range(5) for draft in (".tmp", "")],
        [f"/o/rank{n}.pt" for n in range(12)],
        [f"/o/model_shard_{n}.pt" for n in range(12)],
        [f"/o/checkpoints/shard_{n}.pt" for n in range(12)],
        [f"/o/rank_{n}/state.pt" for n in range(4)],
        [f"/o/checkpoint_3/model_{n}.safetensors" for n in range(4)],
    ],
)
@pytest.mark.parametrize("first_s", [99.3, 99.9], ids=["in a gap", "in a file"])
def test_every_file_of_a_save_is_waited_for(paths, first_s):
    writes = in_turn(paths, first_s, gap_s=2.0 if len(paths) < 10 else 1.0)
    assert 0 < end_of_wait(writes) - writes[-1][2] < 3.2


def test_the_gap_is_short_after_a_file_named_as_a_whole_checkpoint_unless_parts_lie_beside_it():
    writes = [("/o/best.pt", 50, 51, 1e4), ("/o/ckpt_200.pt", 99, 99.75, 1e4)]
    assert end_of_wait([*writes, ("/data/train.bin", 1, 2, 1e4)]) == 100.25
    assert end_of_wait([*writes, ("/o/optimizer_100.pt", 50, 51, 1e4)]) == 102.75


def test_a_longer_gap_is_waited_for_on_the_trackers_word_but_not_for_ever():
    writes = in_turn(["/o/checkpoint-5/model.bin", "/o/checkpoint-5/optimizer.pt"], 99, gap_s=12)
    assert end_of_wait(writes) < writes[1][1]
    assert writes[1][2] < end_of_wait(writes, is_unfinished=True) < 128


@pytest.mark.parametrize("names", [["c.pt"], ["c_{}.pt"], ["m.pt", "o.pt"], ["m{}.pt", "o{}.pt"]])
@pytest.mark.parametrize("offset_s", [0.0, 0.3, 0.5, 0.7, 1.2, 1.9])
def test_a_trainer_that_saves_all_the_time_is_stopped_soon_and_between_two_saves(names, offset_s):
    saves = [
        in_turn([f"/o/{name.format(n)}" for name in names], 90 + offset_s + 2 * n, gap_s=0.4)
        for n in range(30)
    ]
    end_s = end_of_wait([write for save in saves for write in save])
    assert end_s < STOP_AT_S + 6
    assert not any(save[0][1] <= end_s < save[-1][2] for save in saves)


def stream(name, first_s, gap_s):
    hashes = (hashlib.sha256(bytes([n])).hexdigest() for n in range(200))
    paths = [name.format(n=n, hash=digest) for n, digest in enumerate(hashes)]
    return in_turn(paths, first_s, gap_s=gap_s)


@pytest.mark.parametrize(
    "name", ["/d/shard_{n}.pt", "/d/{hash}.npz", "/d/{hash}/x.npz", "/d/rank0_{hash}.pt"]
)
@pytest.mark.parametrize(
    ("first_s", "gap_s", "latest_s"), [(90, 0, 101.3), (90, 0.3, 100.3), (99, 0.3, 103.3)]
)
def test_a_stream_of_independent_files_is_no_save(name, first_s, gap_s, latest_s):
    writes = stream(name, first_s, gap_s)
    end_s = end_of_wait(writes, is_unfinished=True)
    assert end_s < latest_s
    assert not gap_s or not look_at(writes, end_s).writers


def test_many_shards_are_a_save_if_the_user_has_named_them():
    writes = in_turn([f"/d/shard_{n}.pt" for n in range(24)], 94, gap_s=0.3)
    assert end_of_wait(writes) < writes[-1][2] < end_of_wait(writes, globs=["shard_*.pt"])


def test_a_save_beside_a_stream_is_waited_for_and_so_is_the_streams_open_file():
    shards = stream("/o/shard_{n}.pt", 90, 0.3)
    save = in_turn(["/o/model.pt", "/o/optimizer.pt"], 99.3, gap_s=2.0)
    assert 0 < end_of_wait([*shards, *save]) - save[-1][2] < 3.2
    assert end_of_wait([*shards, ("/o/large.pt", 99, 110, 5e6)]) == pytest.approx(110, abs=0.3)


def test_a_file_that_is_rewritten_without_a_break_is_given_up_on_and_is_no_log():
    logs = set()
    assert end_of_wait(in_turn(["/o/c.pt"] * 99, 90, write_s=2, gap_s=0), logs=logs) < 111
    assert not logs


def test_a_slow_file_is_a_log_but_a_fast_one_is_waited_for_up_to_ten_minutes():
    logs, slow = set(), [("/o/preds.h5", 0, 9999, 100)]
    assert end_of_wait(slow, logs=logs) < 121
    assert end_of_wait(slow, logs=logs) == STOP_AT_S
    assert 300 < end_of_wait([("/o/c.pt", 99, 300, 5e6)]) < 304
    assert end_of_wait([("/o/c.pt", 99, 9999, 5e6)]) == 700
    assert end_of_wait([("/o/mapped.bin", 0, 9999, 0)]) == pytest.approx(105, abs=0.1)

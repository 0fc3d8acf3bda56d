"""Files that are saved side by side, and saves that lack a part which an earlier one had."""

import os
import shutil
import time
from itertools import count

import pytest

from guard.checkpoints import part_names
from guard.runs.checkpoints import named_path

from support.checkpoint_files import pack_safetensors, write_torch
from support.tracking import next_moment
from support.waiting import wait_for

_seeds = count()


def save(folder, *names, step=None):
    for name in names:
        optimizer = "optim" in name or "ckpt" in name
        write_torch(folder / name, optimizer=optimizer, step=step, seed=next(_seeds))
    next_moment()


def listed(run):
    """Each version's files, state and presence."""
    return [
        (" ".join(f.path for f in c.files) if c.files else os.path.basename(c.path), c.state)
        + (() if c.present else ("gone",))
        for c in run.checkpoints()
    ]


def wait_last(run, number, state="intact", files=2):
    def is_there():
        last = run.checkpoints()[-1:]
        return [(c.number, c.state, len(c.files or [c])) for c in last] == [(number, state, files)]

    wait_for(is_there)


@pytest.mark.parametrize(
    ("names", "together"),
    [
        ("model.pt optimizer.pt", True),
        ("model_000100.pt optim_100.pt", True),
        ("G.pth D.pth", True),
        ("latest_net_G_A.pth latest_net_G_B.pth", True),
        ("netG_epoch_3.pth netD_epoch_3.pth", True),
        ("ckpt_rank0.safetensors ckpt_rank1.safetensors", True),
        ("ckpt_shard0.pt ckpt_shard1.pt", True),
        ("model-00001-of-00002.safetensors model-00002-of-00002.safetensors", True),
        ("resnet18.pt optimizer.pt", True),
        ("model.pt trainer_state.pt", True),
        ("best_model.pt best_optimizer.pt", True),
        ("last.pt best.pt", False),
        ("best.pt optimizer.pt", False),
        ("model_100.pt model_200.pt", False),
        ("model_100.pt optim_200.pt", False),
        ("a_model.pt b_optimizer.pt", False),
        ("checkpoint.pt model.pt", False),
        ("model.pt model.onnx", False),
        ("model.pt model_state_dict.pt", False),
        ("lora_rank4.pt lora_rank8.pt", False),
        ("shard_0.pt shard_1.pt", False),
    ],
)
def test_which_names_are_parts_of_one_save(names, together):
    assert part_names.are_siblings(*map(part_names.parse, names.split())) == together


@pytest.mark.parametrize(
    ("names", "role"),
    [
        ("model.pt optimizer.pt", "resume"),
        ("model.pt ema.pt", "weights"),
        ("G.pt optimG.pt", "resume"),
    ],
)
def test_a_save_goes_by_the_name_of_its_model(begin, cwd, names, role):
    run = begin()
    for name in names.split():
        save(cwd, name)
    assert [(found.entry, found.role) for found in run.finish()] == [(names.split()[0], role)]


def test_a_late_scan_joins_each_saves_files_and_doubts_the_one_cut_off(begin, cwd):
    run = begin()
    for step in 100, 200:
        save(cwd, f"model_{step}.pt", f"optim_{step}.pt")
    save(cwd, "best.pt")
    save(cwd, "model_300.pt")
    first, _, _, cut = run.finish()
    assert listed(run) == [
        ("model_100.pt optim_100.pt", "intact"),
        ("model_200.pt optim_200.pt", "intact"),
        ("best.pt", "intact"),
        ("model_300.pt", "torn"),
    ]
    assert (named_path(first), first.step, first.role) == (f"{cwd}/model_100.pt", 100, "resume")
    assert cut.suspect
    assert "optim_200.pt" in cut.problem
    assert run.check_sums() == 6
    before = run.checkpoints()
    run.new_attempt()
    assert run.finish() == before


@pytest.mark.parametrize(
    "names", [("model.pt", "optimizer.pt"), ("optimizer.pt", "model.pt"), ("G.pth", "D.pth")]
)
def test_a_kill_between_siblings_overwritten_in_place_leaves_no_mixture(begin, cwd, names):
    run, both = begin().track(), " ".join(sorted(names))
    for number in 1, 2:
        save(cwd, *names)
        wait_last(run, number)
    save(cwd, names[0])
    wait_last(run, 3, "torn", 1)
    wait_for(lambda: run.savings()[-1])
    run.finish()
    expected = [(both, "intact", "gone"), (both, "intact", "gone"), (names[0], "torn")]
    assert listed(run) == expected
    run.finish()  # as the recovery of a lost run does
    assert listed(run) == expected


def test_being_cut_off_twice_is_no_change_of_layout_but_going_on_is(begin, cwd):
    run = begin()
    save(cwd, "model_1.pt", "optim_1.pt")
    save(cwd, "model_2.pt")
    run.finish()
    run.new_attempt()
    for step in 3, 4, 5:
        save(cwd, f"model_{step}.pt")
    states = [found.state for found in run.finish()]
    assert states == ["intact", "torn", "unchecked", "intact", "intact"]


@pytest.mark.parametrize(
    ("saves", "last_state"),
    [
        ("model, ema model, model", "intact"),
        ("model optim, model optim meta, model optim", "intact"),
        ("model optim ema, model optim, model optim, model optim ema, model optim", "intact"),
        ("model optim, model optim ema, model", "torn"),
        ("model optim, model optim ema, ema model", "torn"),
        ("G D, G D optimG optimD, G D, G D optimG", "torn"),
        ("G D, G, G D, G", "torn"),
        ("model_rank0, model_rank0 model_rank1, model_rank0", "torn"),
    ],
)
def test_a_part_that_an_intact_save_did_without_is_not_required(begin, cwd, saves, last_state):
    run = begin()
    for step, parts in enumerate(saves.split(", "), 1):
        for part in parts.split():
            save(cwd, f"{part}_{step}00.pt")
    assert run.finish()[-1].state == last_state


def test_a_later_attempt_knows_which_parts_are_occasional(begin, cwd):
    run = begin()
    save(cwd, "model_1.pt")  # cut off, which shows nothing
    run.finish()
    run.new_attempt()
    save(cwd, "model_2.pt", "optim_2.pt")
    save(cwd, "model_3.pt", "optim_3.pt", "ema_3.pt")
    run.finish()
    run.new_attempt()
    save(cwd, "model_4.pt", "optim_4.pt")
    save(cwd, "model_5.pt")
    assert [found.state for found in run.finish()[-2:]] == ["intact", "torn"]


def test_a_rank_that_stops_saving_is_missed_for_the_rest_of_the_attempt(begin, cwd):
    run = begin()
    save(cwd, "ckpt_1_rank1.pt", "ckpt_1_rank0.pt")
    for step in 2, 3:
        save(cwd, f"ckpt_{step}_rank0.pt")
    found = run.finish()
    assert [one.state for one in found] == ["intact", "torn", "torn"]
    assert (found[0].entry, found[0].step) == ("ckpt_1_rank0.pt", 1)
    run.new_attempt()
    for step in 4, 5:
        save(cwd, f"ckpt_{step}_rank0.pt")
    assert run.finish()[-1].state == "intact"


@pytest.mark.parametrize(
    ("world_size", "ranks", "state"),
    [(3, "012", "intact"), (3, "01", "torn"), (2, "0", "torn"), (None, "02", "torn")],
)
def test_a_first_save_needs_every_rank_that_is_known_of(begin, cwd, world_size, ranks, state):
    run = begin()
    run.manifest.world_size = world_size
    save(cwd, *(f"ckpt_rank{rank}.pt" for rank in ranks))
    assert [found.state for found in run.finish()] == [state]


@pytest.mark.parametrize(
    "names",
    [
        "ckpt_1.pt ckpt_0.pt ckpt_2.pt",
        "ckpt_r0.pt ckpt_r1.pt",
        "ckpt_0.pt rng_0.pt ckpt_1.pt rng_1.pt",
        "ckpt_0.pt ckpt_1.pt rng_1.pt rng_0.pt",
    ],
)
def test_states_of_one_step_that_a_bare_number_tells_apart_are_ranks(begin, cwd, names):
    run, names = begin().track(), names.split()
    for number in 1, 2:
        save(cwd, *names, step=100 * number)
        wait_last(run, number, files=len(names))
    save(cwd, names[0], step=300)
    _, whole, cut = run.finish()
    assert (whole.entry, whole.step, cut.state) == (min(names), 200, "torn")


@pytest.mark.parametrize(
    "names",
    [
        "rank{rank}/ckpt.pt",
        "rank_{rank}/step_{step}.pt",
        "rank{rank}/saves/ckpt.pt",
        "rank{rank}/model.pt rank{rank}/optimizer.pt",
        "rank{rank}/step_{step}/model.pt rank{rank}/step_{step}/optimizer.pt",
    ],
)
def test_ranks_with_a_folder_each_save_one_checkpoint(begin, cwd, names):
    def files(step, *ranks):
        return [name for rank in ranks for name in names.format(rank=rank, step=step).split()]

    run = begin().track()
    for number in 1, 2:
        save(cwd / "out", *files(number, 1, 0), step=number)
        wait_last(run, number, files=len(files(number, 0, 1)))
    save(cwd / "out", *files(3, 0), step=3)
    _, whole, cut = run.finish()
    assert (whole.path, whole.entry, whole.step) == (f"{cwd}/out", files(2, 0)[0], 2)
    assert [file.path for file in whole.files] == files(2, 0, 1)
    assert (whole.state, cut.state) == ("intact", "torn")
    before = run.checkpoints()
    run.new_attempt()
    assert run.finish() == before


def test_a_ranks_own_save_folder_brings_its_state_files_and_its_number(begin, cwd):
    run = begin()
    for rank in 0, 1:
        save(cwd / f"rank{rank}/ckpt_50", "model.pt", "optimizer.pt")
        (cwd / f"rank{rank}/ckpt_50/state.json").write_text('{"seen": 7}')
    [found] = run.finish()
    assert (named_path(found), found.step) == (f"{cwd}/rank0/ckpt_50/model.pt", 50)
    assert (found.state, len(found.files)) == ("intact", 6)


@pytest.mark.parametrize(("world_size", "sizes"), [(2, [2]), (None, [1, 1])])
def test_a_folder_for_each_gpu_is_one_save_only_in_a_job_of_ranks(begin, cwd, world_size, sizes):
    run = begin()
    run.manifest.world_size = world_size
    save(cwd, "gpu0/last.pt", "gpu1/last.pt")
    assert [len(c.files or [c]) for c in run.finish()] == sizes


@pytest.mark.parametrize("world_size", [None, 2])
@pytest.mark.parametrize("places", ["rank4 rank8", "rank1 rank2", "llama_rank8", "gpu1", "node0"])
def test_a_sweep_over_ranks_or_a_mere_place_keeps_its_save_folders(begin, cwd, places, world_size):
    run = begin()
    run.manifest.world_size = world_size
    for place in places.split():
        save(cwd / place / "step_5", "model.pt", "optimizer.pt")
    assert [c.path for c in run.finish()] == [f"{cwd}/{place}/step_5" for place in places.split()]


def test_the_name_of_a_project_under_a_disks_folder_says_nothing_of_its_files(begin, cwd):
    run = begin()
    save(cwd / "gpu1/adam", "model.pt")
    assert [c.role for c in run.finish()] == ["weights"]


@pytest.mark.parametrize("word", ["rank", "gpu"])
@pytest.mark.parametrize("names", ["model.pt extra.pt optimizer.pt", "a/model.pt b/optimizer.pt"])
@pytest.mark.slow
def test_all_in_the_ranks_save_folders_is_one_save_however_late_a_rank_is(begin, cwd, word, names):
    run, names = begin(), names.split()
    run.manifest.world_size = 2
    run.track()
    save(cwd / f"{word}1/step_5", *names)
    wait_for(run.checkpoints)
    save(cwd / f"{word}0/step_5", *names)
    [found] = [c for c in run.finish() if c.present]
    assert (named_path(found), found.step) == (f"{cwd}/{word}0/step_5/{names[0]}", 5)
    assert (found.state, len(found.files)) == ("intact", 2 * len(names))


def test_ranks_folders_stay_one_version_when_moved(begin, cwd):
    run = begin().track()
    save(cwd / "out", "rank0/ckpt.pt", "rank1/ckpt.pt")
    wait_last(run, 1)
    os.rename(cwd / "out", cwd / "done")
    [found] = run.finish()
    assert (named_path(found), found.present) == (f"{cwd}/done/rank0/ckpt.pt", True)
    assert run.check_sums() == 2


def test_a_sweep_over_ranks_is_separate_saves(begin, cwd, monkeypatch):
    monkeypatch.setattr("guard.checkpoints.siblings._RANKS_APART_S", 0.0)
    run = begin()
    for rank in 4, 8:
        save(cwd / f"rank{rank}", "model.pt", "optimizer.pt")
    run.finish()
    assert run.table("entry", "state") == [(f"rank{n}", "model.pt", "intact") for n in (4, 8)]


def test_ranks_that_state_only_an_epoch_have_no_step(begin, cwd):
    run = begin()
    run.manifest.world_size = 4
    tensors = {"optimizer.state.0.exp_avg": ("F32", (1,), bytes(4))}
    data = pack_safetensors(tensors, step=10).replace(b'"step": "10"', b'"epoch": "0"')
    for rank in range(4):
        (cwd / f"ckpt_{rank}.safetensors").write_bytes(data)
    assert [(len(found.files), found.step, found.epoch) for found in run.finish()] == [(4, None, 0)]


@pytest.mark.parametrize(
    ("names", "steps"),
    [("ckpt_{}.pt", (5, 6)), ("ckpt_{}.pt", (None, None)), ("ckpt_seed{}.pt", (5, 5))],
)
def test_other_numbered_states_are_separate_saves(begin, cwd, names, steps):
    run = begin()
    for number, step in enumerate(steps):
        save(cwd, names.format(number), step=step)
    run.finish()
    assert listed(run) == [(names.format(number), "intact") for number in (0, 1)]


def test_files_of_different_steps_are_torn_until_they_agree(begin, cwd):
    run = begin()
    save(cwd, "optimizer.pt", step=1)
    save(cwd, "model.pt", step=2)
    run.track()
    wait_last(run, 1, "torn")
    assert "different steps, 2 and 1" in run.checkpoints()[0].problem
    save(cwd, "optimizer.pt", step=2)
    wait_last(run, 2)
    assert run.finish()[-1].step == 2


def test_a_whole_training_state_is_no_sibling_of_the_weights_beside_it(begin, cwd):
    run = begin()
    save(cwd, "model.pt")
    write_torch(cwd / "train_state.pt", optimizer=True)
    run.finish()
    assert run.table() == ["model.pt", "train_state.pt"]


def test_networks_of_different_steps_are_separate_saves(begin, cwd):
    run = begin()
    save(cwd, "encoder.pt", step=500)
    save(cwd, "classifier.pt", step=40)
    run.finish()
    assert listed(run) == [("encoder.pt", "intact"), ("classifier.pt", "intact")]


def test_an_optimizer_that_counts_its_own_steps_is_doubted_only_once(begin, cwd):
    run = begin()
    for epoch in 1, 2, 3:
        save(cwd, f"model_{epoch}.pth", step=epoch)
        save(cwd, f"optim_{epoch}.pth", step=5 * epoch)
    assert [found.state for found in run.finish()] == ["torn", "intact", "intact"]


def test_a_completed_runs_last_save_was_not_cut_off(begin, cwd):
    run = begin().track()
    save(cwd, "model.pt", "optimizer.pt")
    wait_last(run, 1)
    save(cwd, "model.pt")
    run.tracker.finish(completed=True)
    wait_last(run, 2, "unchecked", 1)


def test_a_tracker_that_begins_in_the_middle_of_a_save_gets_into_step(begin, cwd):
    run = begin()
    started_ns = time.time_ns()
    wait_for(lambda: time.time_ns() > started_ns + 0.5e9)
    save(cwd, "optimizer.pt", "model.pt")
    os.utime(cwd / "optimizer.pt", ns=(started_ns, started_ns))
    run.track()
    wait_last(run, 1)
    os.utime(write_torch(cwd / "new.tmp"), ns=((cwd / "model.pt").stat().st_mtime_ns,) * 2)
    os.rename(cwd / "new.tmp", cwd / "optimizer.pt")
    wait_last(run, 2)


def test_a_save_is_completed_after_its_tracker_has_died(begin, cwd):
    run = begin()
    for step in 1, 2:
        save(cwd, f"model_{step}.pt")
        run.finish()
        save(cwd, f"optim_{step}.pt")
        run.finish()
    assert listed(run) == [(f"model_{n}.pt optim_{n}.pt", "intact") for n in (1, 2)]


def test_siblings_that_are_renamed_or_redated_stay_one_version(begin, cwd):
    run = begin().track()
    save(cwd / "out", "model.pt", "optimizer.pt")
    wait_last(run, 1)
    for name in "model", "optimizer":
        os.rename(cwd / f"out/{name}.pt", cwd / f"out/{name}_prev.pt")
    wait_for(lambda: listed(run) == [("model_prev.pt optimizer_prev.pt", "intact")])
    os.rename(cwd / "out", cwd / "done")
    [found] = run.finish()
    assert (named_path(found), found.present) == (f"{cwd}/done/model_prev.pt", True)
    next_moment()
    (cwd / "done/model_prev.pt").touch()
    run.new_attempt()
    assert run.finish() == [found]
    assert run.check_sums() == 2


def test_weights_outlive_an_optimizer_file_that_each_save_overwrites(begin, cwd):
    run = begin().track()
    save(cwd, "model_1.pt", "optimizer.pt")
    wait_last(run, 1)
    save(cwd, "model_2.pt", "optimizer.pt")
    wait_last(run, 3, files=1)
    save(cwd, "optimizer.pt")
    run.finish()
    run.finish()  # a tracker that starts afresh pairs no old weights with the new optimizer
    assert listed(run) == [
        ("model_1.pt optimizer.pt", "intact", "gone"),
        ("model_2.pt optimizer.pt", "intact", "gone"),
        ("model_1.pt", "intact"),
        ("optimizer.pt", "torn"),
    ]


def test_a_folder_that_lacks_a_part_is_suspect_but_not_for_results(begin, cwd):
    run = begin()
    save(cwd / "step_1", "eval.json")
    for step in 1, 2, 3:
        save(cwd / f"step_{step}", "model.pt", "custom_checkpoint_0.pkl")
        if step < 3:
            save(cwd / f"step_{step}", "custom_checkpoint_1.pkl")
    shutil.copytree(cwd / "step_3", cwd / "checkpoint-final", copy_function=shutil.copy)
    found = run.finish()
    assert [one.state for one in found] == ["intact", "intact", "torn", "intact"]
    assert "custom_checkpoint_1.pkl" in found[2].problem


def test_an_occasional_part_that_is_left_in_a_folder_makes_it_suspect(begin, cwd):
    run, folder = begin(), cwd / "checkpoint-last"
    for names in ["model.pt"], ["model.pt", "optimizer.pt"], ["model.pt"]:
        save(folder, *names)
        found = run.finish()
    assert [one.state for one in found] == ["intact", "intact", "torn"]


@pytest.mark.slow
def test_a_folder_overwritten_in_place_is_suspect_until_each_part_is_new(begin, cwd):
    run, folder = begin(), cwd / "checkpoint-last"
    save(folder, "model.pt", "optimizer.pt")
    run.finish()
    run.new_attempt()
    run.track()
    save(folder, "model.pt")
    wait_last(run, 2, "torn")
    assert run.checkpoints()[-1].problem == "its optimizer.pt is left from an earlier save"
    save(folder, "optimizer.pt")
    assert [(one.state, one.present) for one in run.finish()] == [
        ("intact", False),
        ("intact", True),
    ]

"""A resume runs the script's set-up again, perhaps with other arguments, code or data."""

import time

import h5py
import pytest
import torch
from safetensors.torch import load_file

from guard.agent.protocol import REFUSED_STATUS

from support.loops import ONE_MODEL, PRELUDE, take_ticks

pytestmark = pytest.mark.trainers

LOOP = """
for epoch in range(3):
    for batch, in DataLoader(data, 6, shuffle=True):
        step(batch)
finish(model)
"""

WITH_ARGUMENTS = """
import argparse
parser = argparse.ArgumentParser()
for name, default in {"epochs": 2, "batch": 6, "width": 4, "rate": 0.01}.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
args = parser.parse_args()
model = nn.Sequential(nn.Linear(4, args.width), nn.Linear(args.width, 4))
optimizer = torch.optim.SGD(model.parameters(), args.rate)
loader = DataLoader(data, args.batch)
for epoch in range(args.epochs):
    for batch, in loader:
        optimizer.zero_grad()
        model(batch).sum().backward()
        tick(epoch, len(batch), optimizer.param_groups[0]["lr"])
        optimizer.step()
"""


def stopped(run, *arguments, at=6):
    assert run.attempt(*arguments, stop_at=at) is None, run.reports
    return run


def edit(run, old, new):
    script = run.folder / "train.py"
    assert old in script.read_text()
    script.write_text(script.read_text().replace(old, new))


def test_the_agent_changes_no_result(forked):
    run = forked(ONE_MODEL, LOOP)
    expected = run.bare()
    assert (run.attempt(), take_ticks(run.folder)) == (0, expected)


def test_an_unseeded_script_gets_the_same_data_and_split_again(forked):
    unseeded = PRELUDE.replace("torch.manual_seed(0), np.random.seed(0), random.seed(0)", "")
    split = """
    data, _ = torch.utils.data.random_split(data, [18, 6])
    drawn = data.indices, random.random(), np.random.rand(), np.random.default_rng().random()
    print(drawn, x.sum().item(), file=open("drawn.txt", "a"), flush=True)
    """
    run = stopped(forked(ONE_MODEL, split, LOOP, prelude=unseeded))
    assert (run.attempt(), run.inexact_because) == (0, [])
    run.bare()
    first, resumed, another = (run.folder / "drawn.txt").read_text().splitlines()
    assert first == resumed != another


def test_a_set_up_that_clears_its_output_costs_no_log_or_checkpoint(forked):
    run = forked(
        ONE_MODEL,
        """
        import os, shutil
        shutil.rmtree("out", ignore_errors=True)
        os.mkdir("out")
        log = open("out/log.csv", "w")
        print("number", file=log)
        for number in range(9):
            step(x)
            print(number, file=log)
            torch.save(number, f"out/{number}.pt")
        log.close()
        """,
    )
    assert stopped(stopped(run, at=3)).attempt() == 0
    assert (run.folder / "out/log.csv").read_text().split() == ["number", *"012345678"]
    assert [torch.load(path) for path in sorted(run.folder.glob("out/*.pt"))] == list(range(9))


def test_a_loop_may_run_through_the_projects_modules(forked):
    run = forked(
        ONE_MODEL,
        """
        from engine import epochs
        epochs.train(step, DataLoader(data, 6, shuffle=True))
        finish(model, epochs.seen)
        """,
    )
    (run.folder / "engine").mkdir()
    (run.folder / "engine/__init__.py").touch()
    (run.folder / "engine/epochs.py").write_text(
        "seen = 0\n"
        "def one_epoch(step, loader):\n"
        "    global seen\n"
        "    for batch, in loader:\n"
        "        step(batch + seen)\n"
        "        seen += 1\n"
        "def train(step, loader):\n"
        "    for epoch in range(3):\n"
        "        one_epoch(step, loader)\n"
    )
    expected = run.bare()
    assert stopped(run).attempt() == 0
    assert (take_ticks(run.folder), run.inexact_because) == (expected, [])


def test_unchanged_data_is_not_saved_and_weights_can_be_taken_out(forked):
    large = "table, rows = torch.randn(1 << 20), [str(n) * 99 for n in range(9999)]\n"
    run = stopped(forked(ONE_MODEL, large, LOOP))
    file = run.snapshot / "rank0/snapshot.pt"
    assert file.stat().st_size < 300_000
    assert torch.load(file, weights_only=True)["state_dicts"]["model"]["0.weight"].shape == (6, 4)
    assert (run.attempt(), run.inexact_because) == (0, [])


def test_data_that_comes_out_otherwise_makes_the_resume_inexact(forked):
    large = "import os\ntable = torch.full([1 << 20], float(os.getpid()))\n"
    run = stopped(forked(ONE_MODEL, large, LOOP))
    assert run.attempt(exact=True) == REFUSED_STATUS
    assert run.attempt() == 0
    assert run.inexact_because == ["its set-up gave `table` other contents this time"]


def test_new_arguments_take_effect_and_are_not_reverted(forked):
    run = stopped(forked(WITH_ARGUMENTS), at=4)
    assert run.attempt("--epochs", "3", "--batch", "12", "--rate", "0.5") == 0
    assert take_ticks(run.folder) == [["0 6 0.01"] * 4 + ["1 12 0.5"] * 2 + ["2 12 0.5"] * 2]
    assert run.inexact_because == ["its arguments have changed"]


def test_a_smaller_batch_holds_at_once_in_the_middle_of_an_epoch(forked):
    run = stopped(forked(WITH_ARGUMENTS), at=2)
    assert run.attempt("--epochs", "1", "--batch", "4") == 0
    assert take_ticks(run.folder) == [["0 6 0.01"] * 2 + ["0 4 0.01"] * 3]


def test_arguments_that_make_another_model_are_refused(forked):
    run = stopped(forked(WITH_ARGUMENTS))
    assert run.attempt("--width", "5") == REFUSED_STATUS
    assert "other shapes" in run.said("refused", "why")[0]


def test_an_edit_outside_the_loop_is_inexact_and_one_inside_is_refused(forked):
    run = forked(ONE_MODEL, LOOP)
    expected = run.bare()
    edit(stopped(run), "step(batch)\n", "step(batch * 2)\n")
    assert run.attempt() == REFUSED_STATUS
    assert "has changed" in run.said("refused", "why")[0]
    edit(run, "step(batch * 2)\n", "step(batch)\nprint('done')\n")
    assert run.attempt() == 0
    assert (take_ticks(run.folder), run.inexact_because) == (expected, ["train.py has changed"])


def test_packages_are_no_part_of_the_script_wherever_they_are_installed(forked, tmp_path):
    (tmp_path / "packages" / "native-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "packages" / "native.py").write_text("import zlib\nstate = zlib.compressobj()")
    set_up = f"import sys\nsys.path.append({str(tmp_path / 'packages')!r})\nimport native\n"
    run = forked(set_up, ONE_MODEL, "for number in range(5):\n    step(x)")
    assert (run.attempt(stop_at=2), run.attempt(), run.inexact_because) == (None, 0, [])


SAVES_AS_IT_GOES = """
import os, sys
from safetensors.torch import save_file
{set_up}
os.makedirs("out", exist_ok=True)
save_file({{"step": torch.tensor(0)}}, "out/best.safetensors")
with open("out/arguments.txt", "w") as file:
    print(*sys.argv[1:], file=file)
for number in range(1, 9):
    step(x)
    if number == 3:
        time.sleep(0.02)
        save_file({{"step": torch.tensor(3)}}, "out/best.safetensors")
"""


@pytest.mark.parametrize("set_up", ["", "os.path.exists('out') and os.rename('out', 'old')"])
def test_new_arguments_replace_a_list_of_them_but_no_trained_checkpoint(forked, set_up):
    pause = "import time\nstep = lambda x, step=step: (time.sleep(0.02), step(x))"
    run = stopped(forked(ONE_MODEL, pause, SAVES_AS_IT_GOES.format(set_up=set_up)), "first")
    assert run.attempt("second") == 0
    assert load_file(run.folder / "out/best.safetensors")["step"] == 3
    assert (run.folder / "out/arguments.txt").read_text() == "second\n"


def test_a_stage_goes_on_in_its_own_folder_and_log(forked):
    stages = """
    import logging, os
    for stage in ("a", "a/b"):
        os.makedirs(stage[-1])
        os.chdir(stage[-1])
        log = logging.getLogger(stage)
        log.setLevel("INFO")
        log.addHandler(logging.FileHandler("log.txt"))
        for number in range(4):
            log.info(stage)
            here = os.getcwd()
            os.chdir(first)
            step(x)
            os.chdir(here)
        open("done", "w").close()
    """
    run = stopped(forked(ONE_MODEL, "import os\nfirst = os.getcwd()", stages))
    assert run.attempt() == 0
    assert (run.folder / "a/b/done").exists()
    assert (run.folder / "a/b/log.txt").read_text() == "a/b\n" * 4


def test_only_a_reading_of_the_clock_is_moved_on(forked):
    clocks = """
    import time
    began = time.monotonic()
    last_reward = float(repr(began))
    for number in range(9):
        step(x)
        tick(began == last_reward)
    """
    run = stopped(forked(ONE_MODEL, clocks))
    assert run.attempt() == 0
    assert take_ticks(run.folder)[0][1::2] == ["True"] * 4 + ["False"] * 5


def test_data_is_found_again_that_was_first_reached_through_a_running_loop(forked):
    loop = """
    import types
    state = types.SimpleNamespace(active=[])
    deep = [[[torch.randn(100_000, 4), [str(row) for row in range(2000)]]]]
    def batches():
        state.active += deep[0][0]
        for row in range(9):
            yield state.active[0][row::20_000]
    for batch in batches():
        step(batch)
    finish(model)
    """
    run = forked(ONE_MODEL, loop)
    expected = run.bare()
    assert stopped(run).attempt() == 0
    assert (take_ticks(run.folder), run.inexact_because) == (expected, [])


def test_a_folds_data_may_be_held_by_an_object_of_the_set_up(forked):
    folds = """
    held = []
    for fold in range(2):
        rows = [str(fold)] * 2000
        held[:] = [rows]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for number in range(9):
            step(x + int(rows[0]))
    """
    run = stopped(forked(ONE_MODEL, folds))
    assert (run.attempt(), run.inexact_because) == (0, [])


def test_what_is_left_over_from_loading_data_costs_no_exactness(forked):
    loading = """
    import concurrent.futures, gzip
    np.savez("rows.npz", x=x)
    arrays = np.load("rows.npz")
    with gzip.open("rows.gz", "wb") as file, concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(file.write, b"").result()
    """
    run = stopped(forked(ONE_MODEL, loading, LOOP))
    assert (run.attempt(), run.inexact_because) == (0, [])


def test_the_first_step_loads_no_lazy_data(forked):
    lazy = """
    from PIL import Image
    Image.new("RGB", (8, 8)).save("image.png")
    images = [Image.open("image.png")] * 2000
    for number in range(2):
        step(x)
    assert images[0].tile, "it has been decoded"
    """
    assert forked(ONE_MODEL, lazy).attempt() == 0


def test_no_snapshot_holds_the_environment_that_an_attempt_was_given(forked):
    set_up = "import os\nos.environ['ACCESS'] = f'granted-{os.getpid()}'"
    run = stopped(stopped(forked(ONE_MODEL, set_up, LOOP), at=3))
    saved = (run.snapshot / "rank0/snapshot.pt").read_bytes()
    assert [word for word in (b"granted-", b"ACCESS", b"GUARD_AGENT") if word in saved] == []


def test_what_training_assigns_in_a_librarys_globals_goes_back(forked):
    flags = """
    from absl import flags
    flags.DEFINE_float("scale", 1.0, "")
    FLAGS = flags.FLAGS
    FLAGS.mark_as_parsed()
    def decay(settings):
        settings.scale *= 0.5
    for number in range(9):
        step(x * FLAGS.scale)
        decay(FLAGS)
        if number == 1:
            torch.backends.mkldnn.enabled = False
        tick(FLAGS.scale, torch.backends.mkldnn.enabled)
    """
    run = stopped(stopped(forked(ONE_MODEL, flags), at=5), at=5)
    assert (run.attempt(), run.inexact_because) == (0, [])
    assert take_ticks(run.folder)[0][-1] == f"{0.5**9} False"


def test_an_object_that_training_gave_to_a_library_is_missed_aloud(forked):
    tee = """
    import sys
    class Tee:
        write, flush = sys.stdout.write, sys.stdout.flush
    for number in range(9):
        step(x)
        if number == 1:
            sys.stdout = Tee()
    """
    run = stopped(forked(ONE_MODEL, tee))
    assert run.attempt() == 0
    assert "cannot restore `sys.stdout`" in run.inexact_because[0]


def rows_in(path):
    with h5py.File(path) as file:
        return sorted(map(int, file))


def test_an_hdf5_file_that_the_set_up_empties_is_put_back(forked):
    log = """
    import h5py
    h5py.File("log.h5", "w").close()
    for number in range(9):
        step(x)
        with h5py.File("log.h5", "a") as log:
            log[str(number)] = number
    """
    run = stopped(forked(ONE_MODEL, log))
    assert (run.attempt(), run.inexact_because) == (0, [])
    assert rows_in(run.folder / "log.h5") == list(range(9))


def test_one_that_stays_open_is_kept_beside_the_new_one(forked):
    log = """
    import h5py
    log = h5py.File("log.h5", "w")
    for number in range(9):
        step(x)
        log[str(number)] = number
    log.close()
    """
    run = stopped(forked(ONE_MODEL, log))
    assert (run.attempt(), run.inexact_because) == (0, ["its set-up began log.h5 again"])
    assert rows_in(run.folder / "log.until-step-6.h5") == list(range(6))
    assert rows_in(run.folder / "log.h5") == [6, 7, 8]


def test_a_folds_start_acts_for_the_fold_that_was_stopped(forked):
    folds = """
    import os
    fold, rates, tried = 0, [0.1, 0.2, 0.3], {}
    while rates:
        fold += 1
        rate = rates.pop(0)
        if rate in tried:
            continue
        tried[rate] = []
        if os.path.exists(f"runs/{fold}"):
            continue
        os.makedirs(f"runs/{fold}")
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for number in range(4):
            loss_of(model, x).backward()
            optimizer.step()
    """
    run = stopped(forked(folds))
    assert (run.attempt(), run.inexact_because) == (0, [])
    assert len(take_ticks(run.folder)[0]) == 12


@pytest.mark.parametrize(("arguments", "status"), [(["new", "more"], 0), (["paper"], 1)])
def test_a_check_for_old_results_is_passed_only_for_the_runs_own(forked, arguments, status):
    check = """
    import os, sys
    if os.path.exists(sys.argv[1]):
        sys.exit("it exists")
    os.makedirs(sys.argv[1])
    for number in range(9):
        step(x)
    """
    run = stopped(forked(ONE_MODEL, check), "new")
    time.sleep(0.02)
    (run.folder / "paper").mkdir()
    assert run.attempt(*arguments) == status


def test_an_edit_may_remove_a_method_or_decorate_a_function(forked):
    script = """
    class Report:
        def unused(self):
            pass
        def method(self):
            return torch.is_grad_enabled()
    def function():
        return torch.is_grad_enabled()
    for number in range(9):
        step(x)
    tick(function(), Report().method())
    """
    run = stopped(forked(ONE_MODEL, script))
    edit(run, "def unused", "def renamed")
    edit(run, "    def method", "    @torch.no_grad()\n    def method")
    edit(run, "def function", "@torch.no_grad()\ndef function")
    assert run.attempt() == 0
    assert take_ticks(run.folder)[0][-1] == "False False"


def test_steps_that_a_crash_undid_may_rotate_their_checkpoints_again(forked):
    rotating = """
    import os, shutil
    last = None
    for number in range(9):
        step(x)
        os.mkdir(f"save-{number}")
        if last:
            shutil.rmtree(last)
        last = f"save-{number}"
        if number == 7 and not os.path.exists("mended"):
            os._exit(1)  # before its last steps are reported
    """
    run = stopped(forked(ONE_MODEL, rotating), at=3)
    assert run.attempt() == 1
    (run.folder / "mended").touch()
    assert (run.attempt(), run.inexact_because) == (0, [])
    assert [path.name for path in run.folder.glob("save-*")] == ["save-8"]


def test_one_changed_row_of_a_table_makes_the_resume_inexact(forked):
    table = """
    import os, pyarrow
    rows = pyarrow.table({"label": [n == 1001 and os.path.exists("fixed") for n in range(3000)]})
    for number in range(9):
        step(x)
    """
    run = stopped(stopped(forked(ONE_MODEL, table), at=3), at=3)
    assert run.inexact_because == []
    (run.folder / "fixed").touch()
    assert run.attempt() == 0
    assert "`rows` other contents" in run.inexact_because[0]

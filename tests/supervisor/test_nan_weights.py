"""Real runs whose weights turn NaN while their loss looks fine."""

import pytest

from support.checkpoint_files import torch_bytes, write_torch
from support.trainers import events, finish, outcome, start, wait_warning
from support.waiting import wait_for

# Saves step 1, then NaN weights for steps 2 and 3. Resumed, it notes the newest file that it finds.
DIVERGES = """
if os.path.exists("go"):
    note("found", max(Path("out").iterdir()).read_bytes().hex())
    sys.exit()
save(PATH.format(step=1), step=1)
note("ready")
until("go")
for step in (2, 3):
    print(f"step={step} loss=0.0")
    save(PATH.format(step=step), step=step, nan=True)
    until(f"after{step}")
until("end")
"""
HEALTHY = torch_bytes(step=1, optimizer=True)


def protected_step(project):
    return (project.status()["protected_checkpoint"] or {}).get("step")


def start_diverging(project, path, *options):
    guard = start(project, f"PATH = {path!r}\n{DIVERGES}", *options)
    wait_for(lambda: protected_step(project) == 1)
    project.write("go")
    return guard


def save_the_second_nan(project):
    wait_warning(project, "NaN or infinity in its weights")
    project.write("after2")
    wait_for(lambda: project.status()["checkpoint"]["step"] == 3)
    project.write("after3")


@pytest.mark.slow
@pytest.mark.parametrize("path", ["out/ckpt.pt", "out/ckpt_{step}.pt"])
def test_stop_on_nan_stops_and_a_script_that_finds_its_own_gets_the_healthy_save(project, path):
    guard = start_diverging(project, path, "--stop-on-nan", "--self-resuming")
    assert guard.wait() == 124
    assert outcome(project) == ("stopped", "diverged")
    project.guard("resume")
    assert (project.path / "found").read_text() == HEALTHY.hex()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "keep"), [("out/ckpt_{step}.pt", "auto"), ("out/ckpt.pt", "1"), ("out/ckpt.pt", "all")]
)
def test_a_run_that_completes_with_nan_weights_warns_and_keeps_its_healthy_copy(
    project, path, keep
):
    hook = "echo saved >> hooked"
    guard = start_diverging(project, path, "--keep", keep, "--on", f"checkpoint={hook}")
    save_the_second_nan(project)
    finish(project, guard)
    assert [event["kind"] for event in project.record("events.jsonl")].count("diverged") == 1
    assert (project.path / "hooked").read_text() == "saved\n"
    assert protected_step(project) == 1
    for number, reference in enumerate([project.latest.name, path.format(step=1)]):
        project.guard("store", "checkout", reference, "--to", f"back{number}.pt")
        assert (project.path / f"back{number}.pt").read_bytes() == HEALTHY
    assert "NaN weights" in project.guard("store", "checkout", "@3", "--to", "nan.pt").stdout


@pytest.mark.slow
def test_another_programs_nan_file_does_not_stop_the_run(project):
    body = """
    note("ready")
    while not os.path.exists("end"):  # enough bytes that it might have written that file
        Path("log.txt").write_text("x" * 100_000)
        time.sleep(0.02)
    """
    guard = start(project, body, "--stop-on-nan")
    write_torch(project.path / "theirs.pt", nan=True)
    wait_warning(project, "only guesses")
    finish(project, guard)


@pytest.mark.slow
def test_stop_after_checkpoint_waits_for_a_good_one(project):
    body = """
    note("ready")
    until("go")
    save("ckpt.pt", step=1, nan=True)
    until("again")
    save("ckpt.pt", step=2)
    until("end")
    """
    guard = start(project, body)
    project.start("stop", "--after-checkpoint")
    wait_for(lambda: "stop_requested" in events(project))
    project.write("go")
    wait_warning(project, "waits on for a good one")
    project.write("again")
    guard.wait()
    assert outcome(project) == ("interrupted", "user")
    assert protected_step(project) == 2


@pytest.mark.slow
def test_the_last_good_checkpoint_stays_listed_however_many_nan_saves_follow(project):
    body = """
    save("out/ckpt_1.pt", step=1)
    note("ready")
    until("go")
    for step in range(2, 110):
        save(f"out/ckpt_{step}.pt", step=step, nan=True)
    until("end")
    """
    guard = start(project, body)
    wait_for(lambda: protected_step(project) == 1)
    project.write("go")
    wait_for(lambda: project.manifest()["checkpoints"][-1]["number"] == 109)
    assert "Last good   out/ckpt_1.pt" in project.guard("status").stdout
    finish(project, guard)

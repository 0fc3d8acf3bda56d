"""A real interactive shell on a real pty."""

import pexpect
import pytest

from support.stepper import stepper, steps
from support.trainers import (
    FAMILY,
    STUBBORN,
    frozen,
    job,
    outcome,
    script,
    wait_frozen,
    wait_thawed,
)
from support.waiting import wait_for

PROMPT = "<shell>"


@pytest.fixture
def shell(project):
    env = project.env | {"PS1": PROMPT, "TERM": "xterm", "HISTFILE": ""}
    env = {name: value for name, value in env.items() if name not in ("COLUMNS", "LINES")}
    with pexpect.spawn(
        "bash --norc --noediting -i", cwd=project.path, env=env, encoding="utf-8", timeout=60
    ) as shell:
        shell.expect_exact(PROMPT)
        yield shell


def run(shell, project, body, options=""):
    shell.sendline(f"guard exec {options} {script(project, body)}")


def exit_status(shell):
    shell.expect_exact(PROMPT)
    shell.sendline("echo status=$?")
    shell.expect(r"status=(\d+)")
    return int(shell.match[1])


def test_colours_and_tqdm_see_a_terminal_and_follow_its_size(shell, project):
    run(
        shell,
        project,
        """
        from tqdm import tqdm
        def size(*_):
            os.write(1, b"size %d %d;" % tuple(os.get_terminal_size()))
        signal.signal(signal.SIGWINCH, size)
        print("\\x1b[31mred", [os.isatty(fd) for fd in range(3)])
        list(tqdm(range(3)))
        size()
        until("end")
        """,
    )
    shell.expect_exact("\x1b[31mred [True, True, True]\r\n")
    shell.expect(r"\r(100%[^\r]*)")
    shell.expect_exact("size 80 24;")
    shell.setwinsize(40, 132)
    shell.expect_exact("size 132 40;")
    project.write("end")
    assert exit_status(shell) == 0
    assert b"True]\n" in (project.latest / "output.log").read_bytes()


def test_input_getpass_and_pdb_with_its_keys_work(shell, project):
    run(
        shell,
        project,
        """
        import getpass
        name = input("name? ")
        word = getpass.getpass("word? ")
        breakpoint()
        print("got", name, len(word))
        """,
    )
    for prompt, answer in [("name? ", "ada"), ("word? ", "hush"), ("(Pdb) ", "p 6 * 7")]:
        shell.expect_exact(prompt)
        assert "hush" not in shell.before
        shell.sendline(answer)
    shell.expect(r"42\s.*\(Pdb\) ")
    shell.sendline("\x1b[A0")  # up-arrow recalls the line
    shell.expect(r"420\s.*\(Pdb\) ")
    shell.sendline("c")
    shell.expect_exact("got ada 4")
    assert exit_status(shell) == 0


@pytest.mark.parametrize("reads", [False, True])
def test_ctrl_c_arrives_once_and_starts_no_stop(shell, project, reads):
    run(
        shell,
        project,
        f"""
        heard = []
        signal.signal(signal.SIGINT, lambda *_: (heard.append(1), note("heard")))
        if {reads}:
            input("name? ")
        note("ready")
        until("end")
        print("heard", len(heard))
        """,
    )
    if reads:
        shell.expect_exact("name? ")
        shell.sendline("ada")
    project.wait_file("ready")
    shell.sendintr()
    project.wait_file("heard")
    assert project.wait_state("running")
    project.write("end")
    shell.expect_exact("heard 1")
    assert exit_status(shell) == 0


def test_ctrl_c_ends_a_scripts_loop_even_in_a_pause(shell, project):
    script(project, FAMILY)
    shell.sendline("bash -c 'for i in 1 2; do guard exec train.py; done'")
    project.wait_file("ready")
    project.guard("pause")
    shell.sendintr()
    assert exit_status(shell) == 130
    assert outcome(project) == ("interrupted", "user")
    assert len(project.json("ls")) == 1


def test_ctrl_c_during_a_stop_cuts_the_grace_short(shell, project):
    run(shell, project, STUBBORN, "--grace 1h")
    project.wait_file("ready")
    project.guard("stop", "--no-wait")
    project.wait_file("asked")
    shell.sendintr()
    assert exit_status(shell) == 137


def test_ctrl_z_stops_the_whole_tree_and_fg_wakes_it(shell, project):
    run(shell, project, f"{FAMILY}\nprint(input('name? ').upper())")
    project.wait_file("ready")
    for _ in range(2):
        shell.sendcontrol("z")
        shell.expect(f"Stopped.*{PROMPT}")
        wait_frozen(project)
        assert len(frozen(project)) == 4
        project.wait_state("paused")
        shell.sendline("fg")
        wait_thawed(project)
    project.write("end")
    shell.expect_exact("name? ")
    shell.sendline("ada")
    shell.expect_exact("ADA")
    assert exit_status(shell) == 0


def test_a_background_job_that_reads_waits_for_fg(shell, project):
    shell.sendline(f"set -b; guard exec {script(project, 'print(input().upper())')} &")
    shell.expect_exact("Stopped")
    shell.sendline("fg")
    shell.sendline("ada")
    shell.expect_exact("ADA")
    assert exit_status(shell) == 0


def test_a_suspended_run_can_be_stopped_from_another_terminal(shell, project):
    run(shell, project, FAMILY)
    project.wait_file("ready")
    shell.sendcontrol("z")
    shell.expect_exact("Stopped")
    project.guard("stop")
    assert outcome(project) == ("interrupted", "user")


def test_closing_the_terminal_loses_no_step(shell, project):
    shell.sendline(f"guard exec {stepper(project, 'after_step = print')}")
    shell.expect_exact("3\r\n")
    shell.close()
    project.wait_state("interrupted")
    assert wait_for(lambda: project.manifest()["snapshot"])["step"] == steps(project)[-1]


def test_closing_the_terminal_hangs_up_the_script_as_usual(shell, project):
    run(shell, project, FAMILY)
    project.wait_file("ready")
    shell.close()
    wait_for(lambda: not project.processes())
    assert outcome(project) == ("interrupted", "signal")


@pytest.mark.parametrize("prefix", ["nohup guard exec", "guard exec"])
def test_limits_hold_for_a_script_that_outlives_its_terminal(shell, project, prefix):
    ignore = "" if "nohup" in prefix else "signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    body = (
        f"{ignore}\nnote('ready'); until('go'); print('on'); x = b'x' * (300 << 20); until('end')"
    )
    shell.sendline(f"{prefix} --max-ram 100M {script(project, body)}")
    project.wait_file("ready")
    shell.close()
    project.write("go")
    wait_for(lambda: not job(project))
    project.wait_state("stopped")
    assert (project.latest / "output.log").read_text() == "on\n"


def test_input_works_under_a_wrapper_that_ignores_job_control(shell, project):
    shell.sendline(f"guard exec timeout 99 python {script(project, 'print(input(1 + 1).upper())')}")
    shell.expect(r"\n2")
    shell.sendline("ada")
    shell.expect_exact("ADA")
    assert exit_status(shell) == 0

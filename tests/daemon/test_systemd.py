"""`guard service`. The tests that need a real systemd are in tests/vm/guest_daemon.py."""

import sys
from pathlib import Path

from support.project import BIN, ROOT


def test_the_unit_is_the_shipped_one_with_this_guard_and_this_queue(project):
    env = project.env | {"XDG_STATE_HOME": '/100% "é"'}
    done = project.guard("service", "install", "--print", "--share-with", "$a b", env=env)
    shipped = (ROOT / "systemd/guard.service").read_text().splitlines()
    command, variable = (line for line in done.stdout.splitlines() if line not in shipped)
    assert Path(command.removeprefix("ExecStart=").split()[0]).samefile(sys.executable)
    assert command.endswith(' -m guard daemon --cpu-jobs=1 "--share-with=$$a b"')
    assert variable == r'Environment="XDG_STATE_HOME=/100%% \x22\xc3\xa9\x22"'


def test_the_live_page_gets_a_second_unit(project):
    done = project.guard("service", "install", "--print", "--serve", "[::]:80", "--allow-host=a")
    daemon, page = (line for line in done.stdout.splitlines() if line.startswith("ExecStart="))
    assert daemon.endswith(" daemon --cpu-jobs=1")
    assert page.endswith(" serve --all-projects --host=:: --port=80 --allow-host=a")
    assert "stays the same" in project.guard("service", "install", "--serve=0", expect=2).stderr


def test_without_systemd_nothing_is_written_and_the_other_way_is_named(project):
    done = project.guard("service", "install", env=project.env | {"PATH": str(BIN)}, expect=1)
    assert "nohup guard daemon" in done.stderr
    assert not Path(project.env["XDG_CONFIG_HOME"]).exists()


def test_the_users_own_unit_for_a_live_page_is_passed_over(project):
    unit = Path(project.env["XDG_CONFIG_HOME"], "systemd/user/guard-serve.service")
    unit.parent.mkdir(parents=True)
    unit.write_text("[Unit]\n")
    done = project.guard("service", "uninstall", env=project.env | {"PATH": str(BIN)}, expect=1)
    assert "daemon is not installed" in done.stderr
    assert unit.read_text() == "[Unit]\n"

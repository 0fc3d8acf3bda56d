import os

import pytest

from guard.sensors.oom import OomEvidence

from support.sysfs import mount_cgroups, write_tree
from support.waiting import wait_for


def log_kill(root, pid):
    with (root / "dev/kmsg").open("a") as log:
        print(f"3,901,88,-;Out of memory: Killed process {pid} (python) total-vm:9kB", file=log)


def give_log(root, pid_namespace):
    write_tree(root, {"dev/kmsg": "6,1,0,-;Linux", "proc/vmstat": "oom_kill 0"})
    (root / "proc/self/ns").mkdir(parents=True)
    (root / "proc/self/ns/pid").symlink_to(f"pid:[{pid_namespace}]")


def test_the_kernels_log_tells_whose_process_was_killed_since_the_start(tmp_path):
    give_log(tmp_path, 4026531836)
    log_kill(tmp_path, 10)
    evidence = OomEvidence(tmp_path)
    log_kill(tmp_path, 20)
    write_tree(tmp_path, {"proc/vmstat": "oom_kill 2"})
    assert not evidence.killed({10, 2})
    assert evidence.killed({10, 20})


def test_in_a_container_the_logs_pids_are_not_believed(tmp_path):
    give_log(tmp_path, 4026532999)
    evidence = OomEvidence(tmp_path)
    log_kill(tmp_path, 20)
    assert not evidence.killed({20})
    write_tree(tmp_path, {"proc/vmstat": "oom_kill 1"})
    assert evidence.killed({7})


@pytest.mark.parametrize(("version", "name"), [(1, "memory.oom_control"), (2, "memory.events")])
def test_a_kill_in_another_cgroup_is_not_ours(tmp_path, version, name):
    own = mount_cgroups(tmp_path, version, "/job") / "job"
    write_tree(own, {name: "oom_kill_disable 0\noom_kill 3"})
    write_tree(tmp_path, {"proc/vmstat": "oom_kill 5"})
    evidence = OomEvidence(tmp_path)
    write_tree(tmp_path, {"proc/vmstat": "oom_kill 6"})
    assert not evidence.killed({7})
    write_tree(own, {name: "oom_kill_disable 0\noom_kill 4"})
    assert evidence.killed({7})


def test_a_count_that_rose_long_ago_is_forgotten(tmp_path):
    write_tree(tmp_path, {"proc/vmstat": "oom_kill 0"})
    evidence = OomEvidence(tmp_path, recent_s=0.06)
    write_tree(tmp_path, {"proc/vmstat": "oom_kill 1"})
    assert wait_for(lambda: not evidence.killed({7}))


def test_with_nothing_to_read_there_is_no_evidence(tmp_path):
    assert not OomEvidence(tmp_path).killed({7})


def test_this_machine_has_not_killed_the_test():
    assert not OomEvidence().killed({os.getpid()})

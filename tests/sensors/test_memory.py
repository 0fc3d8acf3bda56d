import psutil
import pytest

from guard.core.units import GIB
from guard.sensors.memory import SystemMemory

from support.sysfs import mount_cgroups, write_tree

NO_V1_LIMIT = 9223372036854771712
both_versions = pytest.mark.parametrize("version", [1, 2])


def set_machine(root, available_gib):
    rows = {"MemTotal": 64, "MemAvailable": available_gib, "AnonPages": 9, "ShmemHugePages": 7}
    lines = (f"{name}:  {gib * 1024**2:>12} kB" for name, gib in (rows | {"Shmem": 2}).items())
    write_tree(root, {"proc/meminfo": "\n".join(lines)})


def set_cgroup(folder, version, limit_gib, used_gib, cache_gib=0, inherited_gib=None):
    """Of what is used, 1 GiB is shared memory, which the kernel lists as cache but cannot drop."""
    half, cache = cache_gib * GIB // 2, (cache_gib + 1) * GIB
    if version == 2:
        stat = f"file {cache}\ninactive_file {half}\nactive_file {half}\nslab_reclaimable 0"
        limit = limit_gib * GIB if limit_gib else "max"
        files = {"memory.max": limit, "memory.current": used_gib * GIB}
    else:
        limit = limit_gib * GIB if limit_gib else NO_V1_LIMIT
        stat = (
            f"hierarchical_memory_limit {inherited_gib * GIB if inherited_gib else limit}\n"
            f"total_cache {cache}\ntotal_inactive_file {half}\ntotal_active_file {half}"
        )
        files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used_gib * GIB}
    write_tree(folder, files | {"memory.stat": stat})


def gib(memory):
    return tuple(size / GIB for size in memory.read())


@pytest.fixture
def root(tmp_path):
    set_machine(tmp_path, available_gib=40)
    return tmp_path


def test_the_real_machine_gives_a_plausible_reading():
    reading = SystemMemory().read()
    assert 0 < reading.available_bytes <= reading.total_bytes <= psutil.virtual_memory().total
    assert reading.held_bytes > 0


def test_without_cgroups_each_reading_is_the_machines(root):
    memory = SystemMemory(root)
    assert gib(memory) == (64, 40, 11)
    set_machine(root, available_gib=3)
    assert gib(memory) == (64, 3, 11)


@pytest.mark.parametrize(
    ("size_gib", "available_gib"),
    [(40, 3 + 38), (1, 3), (200, 64 - 11)],
    ids=["large", "under its minimum", "the host's, seen from a container"],
)
def test_what_zfs_would_give_back_is_available(root, size_gib, available_gib):
    set_machine(root, available_gib=3)
    rows = {"c": 50, "c_min": 2, "c_max": 60, "data_size": 7, "size": size_gib, "l2_size": 99}
    lines = [f"{name:<31} 4    {size * GIB}" for name, size in rows.items()]
    write_tree(root, {"proc/spl/kstat/zfs/arcstats": "\n".join(["name  type data", *lines])})
    assert gib(SystemMemory(root)) == (64, available_gib, 11)


@both_versions
def test_a_container_sees_its_own_limit_less_cache_that_can_be_dropped(root, version):
    set_cgroup(mount_cgroups(root, version, "/"), version, 8, used_gib=7, cache_gib=4)
    assert gib(SystemMemory(root)) == (8, 5, 11)


@both_versions
def test_whichever_ancestor_or_machine_has_least_room_is_read(root, version):
    top = mount_cgroups(root, version, "/slice/job/step")
    set_cgroup(top / "slice", version, 32, used_gib=10)
    set_cgroup(top / "slice/job", version, 8, used_gib=2)
    set_cgroup(top / "slice/job/step", version, None, used_gib=2)
    memory = SystemMemory(root)
    assert gib(memory)[:2] == (8, 6)
    set_cgroup(top / "slice", version, 32, used_gib=29)
    assert gib(memory)[:2] == (32, 3)
    set_machine(root, available_gib=1)
    assert gib(memory)[:2] == (64, 1)


@both_versions
def test_a_limit_is_followed_as_it_is_lowered_and_lifted(root, version):
    top = mount_cgroups(root, version, "/")
    set_cgroup(top, version, 8, used_gib=5)
    memory = SystemMemory(root)
    set_cgroup(top, version, 4, used_gib=5)
    assert gib(memory)[:2] == (4, 0)
    set_cgroup(top, version, None, used_gib=5)
    assert gib(memory)[:2] == (64, 40)


@both_versions
def test_a_limit_above_the_machines_memory_is_not_read(root, version):
    set_cgroup(mount_cgroups(root, version, "/"), version, 65, used_gib=60)
    assert gib(SystemMemory(root))[:2] == (64, 40)


def test_a_container_that_is_shown_only_its_own_cgroup_finds_a_limit_above_it(root):
    top = mount_cgroups(root, 1, "/docker/a b", shown="/docker/a\\040b")
    set_cgroup(top, 1, None, used_gib=2, inherited_gib=6)
    assert gib(SystemMemory(root))[:2] == (6, 4)


@pytest.mark.parametrize("files", [{}, {"proc/meminfo": "MemTotal: 5 kB"}])
def test_unreadable_figures_are_an_error_and_never_zero(tmp_path, files):
    write_tree(tmp_path, files)
    memory = SystemMemory(tmp_path)
    with pytest.raises(OSError, match="meminfo"):
        memory.read()

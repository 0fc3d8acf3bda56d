"""Made-up /proc and /sys trees."""


def write_tree(root, files):
    """Write each value as a line, in place, as a reader with the file open would see it change."""
    for name, value in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")


def mount_cgroups(root, version, own, *, shown="/"):
    """Put this process in the memory cgroup `own`, and return where `shown` is mounted."""
    if version == 2:
        member, mount = f"0::{own}", "/sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw"
    else:
        member = f"5:cpu,cpuacct:/\n4:memory:{own}\n0::/"
        mount = "/sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"
    others = (
        "1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:3 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu"
    )
    mounts = f"{others}\n3 1 0:4 {shown} {mount}"
    write_tree(root, {"proc/self/cgroup": member, "proc/self/mountinfo": mounts})
    return root / mount.split()[0].lstrip("/")

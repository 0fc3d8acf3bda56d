# What getting a cgroup adds to guard's start. It runs in the guest: see docs/benchmarks.md.
set -e
[[ -e /usr/local/sbin/vm-job ]] || { echo "Run this through tests/vm/systemd-vm." >&2; exit 2; }

probe='
import subprocess, sys, time
import guard.cli.exec
from guard.runs.records import Limits
from guard.process.cgroup import claim

began = time.monotonic()
claim(Limits(), 2**30)
claimed = time.monotonic()
subprocess.run([sys.executable, "-c", "pass"])
print(f"{(claimed - began) / (time.monotonic() - claimed):.3f}")
'

measure() {
    local name=$1 && shift
    echo "$name: $(for _ in {1..7}; do "$@" "$VM_VENV/bin/python" -c "$probe"; done | sort -n | sed -n 4p)"
}

echo 'Median of 7, as a multiple of `python -c pass`'
measure "No user manager" runuser --user nobody --
measure "A delegated scope" as-dev systemd-run --user --quiet --scope --property=Delegate=yes
measure "A login" runuser --login dev --command 'exec "$@"' -- -

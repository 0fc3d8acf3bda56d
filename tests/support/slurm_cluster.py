"""A real Slurm of this user's own: on loopback, in a scratch folder, and with no cgroup plugin."""

import getpass
import os
import re
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.waiting import wait_for

GRACE_TIME_S = 120

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MessageTimeout=60
NodeName=a NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4
NodeName=b NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4
PartitionName=abrupt Nodes=a,b PriorityTier=1 Default=YES
PartitionName=gentle Nodes=a,b PriorityTier=1 GraceTime={grace_s}
PartitionName=urgent Nodes=a,b PriorityTier=2 PreemptMode=OFF
"""


class Cluster:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, **options):
        options.setdefault("env", os.environ | self.env)
        done = subprocess.run(list(map(str, command)), capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return os.fsdecode(done.stdout).strip()

    def field(self, job, name):
        return re.search(rf"\s{name}=(\S*)", self.run("scontrol", "show", "job", job))[1]

    def wait_state(self, job, state):
        wait_for(lambda: self.field(job, "JobState") == state, timeout_s=180)

    def preempt(self):
        """Ask for every core, at a higher priority."""
        self.run("sbatch", "-p", "urgent", "-N2", "--exclusive", "-o", "/dev/null", "--wrap=true")

    def cancel_all(self):
        self.run("scancel", "--user", getpass.getuser())
        wait_for(lambda: not self.run("squeue", "--noheader"), timeout_s=120)


@contextmanager
def running():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)  # munged insists that its socket can be reached
        cluster = Cluster(folder)
        _configure(folder)

        def start(*command):
            path = f"{os.environ['PATH']}:/usr/sbin"
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            daemon = subprocess.Popen(command, env=cluster.env | {"PATH": path}, **quiet)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log"))
        start("munged", "--foreground", f"--socket={folder}/munge", *files)
        wait_for((folder / "munge").exists)
        start("slurmctld", "-D")
        for node in "ab":
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: cluster.run("sinfo", "-h", "-p", "abrupt", "-o", "%t") == "idle")
        yield cluster


def _configure(folder):
    host = socket.gethostname().partition(".")[0]
    # Slurm listens on the address of the machine's name.
    assert socket.gethostbyname(host).startswith("127."), f"{host} must resolve to loopback"
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [listener.getsockname()[1] for listener in listeners]
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    values = {"host": host, "user": getpass.getuser(), "grace_s": GRACE_TIME_S}
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, ports=ports, **values))

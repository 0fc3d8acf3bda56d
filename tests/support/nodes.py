"""Several guards that are the nodes of one run, with a tiny trainer each."""

import subprocess

from support.trainers import script
from support.waiting import wait_for

RUN_ID = "job"

_AS_RANK = """
rank = int(os.environ["RANK"])
def save_part(step, **options):
    folder = Path(os.environ["GUARD_OUTPUT_DIR"], f"checkpoint-{step}")
    save(folder / f"rank{rank}.pt", step=step, **options)
"""

WAITER = """
def on_term(*_):
    note(f"asked{rank}")
    save_part(7)
    os._exit(0)
signal.signal(signal.SIGTERM, on_term)
print("this is rank", rank)
note(f"ready{rank}", os.getpid())
until(f"end{rank}")
sys.exit(int(Path(f"end{rank}").read_text() or 0))
"""


def write_trainer(project, body):
    """Beside the usual prelude, it has `rank` and `save_part`."""
    script(project, _AS_RANK + body)


def node_env(project, number, count=2):
    names = {"NODE_RANK": number, "NNODES": count, "RANK": number, "WORLD_SIZE": count}
    return project.env | {name: str(value) for name, value in names.items()} | {"LOCAL_RANK": "0"}


def start_node(project, number, *options, count=2, **popen):
    command = ["exec", "--run-id", RUN_ID, *options, "train.py"]
    return project.start(*command, env=node_env(project, number, count), **popen)


def start_nodes(project, body=WAITER, *options, count=2):
    """Node 0 comes last, as it may. Returns once all have noted `ready` and been heard."""
    write_trainer(project, body)
    guards = [start_node(project, n, *options, count=count) for n in reversed(range(count))]
    wait_ready(project, count)
    return guards[::-1]


def wait_ready(project, count=2):
    for number in range(count):
        project.wait_file(f"ready{number}")
    for number in range(count):
        folder = node_folder(project, number)
        wait_for(lambda folder=folder: states(project, folder) == ["running"] * count)


def node_folder(project, number):
    run = project.runs_dir / RUN_ID
    return run / "nodes" / str(number) if number else run


def states(project, folder=None):
    return [node["state"] for node in project.manifest(folder).get("nodes", [])]


def can_name_a_host():
    return subprocess.run(["unshare", "-Uru", "true"], capture_output=True).returncode == 0


def on_host(name):
    """What to put before a command so that it sees another host name."""
    return ["unshare", "-Uru", "sh", "-c", f'hostname {name} && exec "$@"', "sh"]

"""Building runs to push and pull, and inspecting a remote that is a folder."""

import json

import zstandard
from msgspec.structs import replace

from guard.core import clock, jsonio
from guard.remotes.format import compressed, parse_revision_name, revision_name
from guard.remotes.pull import pull_run
from guard.remotes.push import push_run
from guard.remotes.remote import Remote
from guard.runs.checkpoints import read_checkpoints
from guard.runs.records import Attempt
from guard.runs.run import RunFolder, this_supervisor
from guard.runs.writer import RunWriter
from guard.store import Store

from support import stores


def make_run(runs_dir, name="train", state="failed", run_id=None, **fields):
    """A run with one attempt. If its state is live, this process is its supervisor."""
    attempt = Attempt(number=1, started_at=clock.stamp(), state=state, supervisor=this_supervisor())
    run = stores.make_run(runs_dir, name, state, attempts=[attempt], **fields)
    if run_id:
        run = RunFolder(run.path.rename(runs_dir / run_id))
        RunWriter(run).write_manifest(replace(run.read_manifest(), run_id=run_id))
    run.log_file.write_text("step 1\n")
    return run


def save(run, data, *, keep=None, name=None):
    """The run's next checkpoint, which the store holds if `keep` is a kind of hold."""
    number = len(read_checkpoints(run)) + 1
    path = stores.save(run.output_dir / (name or f"step-{number}.safetensors"), data)
    checkpoint = stores.record(run, path, number, attempt=len(run.read_manifest().attempts))
    if keep:
        Store(run.runs_dir).store_checkpoint(run, checkpoint, keep)
    return checkpoint


def add_attempt(run, started_at):
    manifest = run.read_manifest()
    attempt = Attempt(number=len(manifest.attempts) + 1, started_at=started_at, state="failed")
    RunWriter(run).write_manifest(replace(manifest, attempts=[*manifest.attempts, attempt]))


def push(run, folder, **options):
    with Remote(str(folder), "backup") as remote:
        return push_run(run, remote, **options)


def pull(folder, runs_dir, reference=None, **options):
    with Remote(str(folder), "backup") as remote:
        return pull_run(reference, remote, runs_dir, runs_dir.parent, **options)


def pulled_run(folder, runs_dir, reference=None, **options):
    return RunFolder(runs_dir / pull(folder, runs_dir, reference, **options).run_id)


def held_bytes(run):
    store = Store(run.runs_dir)
    return [stores.stored_bytes(store, f.sha256) for hold in store.holds(run) for f in hold.files]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def snapshot(folder):
    """The newest run's newest `.snapshot` object, as plain JSON; empty if there is none."""
    for path in sorted(folder.glob("runs/*.snapshot"))[-1:]:
        try:
            return json.loads(zstandard.decompress(path.read_bytes()))
        except FileNotFoundError:  # a mirror has just replaced it
            return snapshot(folder)
    return {}


def steps_on(folder):
    return [entry["checkpoint"]["step"] for entry in snapshot(folder).get("checkpoints", ())]


def rewrite(folder, edit):
    """Call `edit(snapshot, manifest)`, and store the result as if it had been pushed."""
    [path] = folder.glob("runs/*.snapshot")
    run_id, number = parse_revision_name(f"runs/{path.name}")
    plain = snapshot(folder)
    manifest = json.loads(plain["manifest"])
    edit(plain, manifest)
    text = jsonio.encode(plain | {"manifest": json.dumps(manifest)})
    path.unlink()
    (folder / revision_name(run_id, number, text)).write_bytes(compressed(text))

"""A tiny trainer that resumes, and that notes in starts.jsonl how each of its lives began.

Files in its directory steer it: at step N, `crash-N` makes it fail once, `tear-N` makes it fail
half-way through that save, and `hold-N` makes it wait until the file is removed.
"""

import json

from support.trainers import script

TRAINER = """
import argparse, json, struct
parser = argparse.ArgumentParser()
parser.add_argument("--out", default="out")
parser.add_argument("--file", default="step-{step}.pt")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--prune", action="store_true")
parser.add_argument("--resume")
parser.add_argument("--config")
args, _ = parser.parse_known_args()

done = 0
if args.resume is not None:
    data = Path(args.resume).read_bytes()
    [done] = struct.unpack_from("<i", data, data.index(b"stepJ") + 5)
with open("starts.jsonl", "a") as starts:
    config = args.config and Path(args.config).read_text()
    facts = {"argv": sys.argv[1:], "from": done, "config": config, "env": dict(os.environ)}
    print(json.dumps(facts), file=starts)

for step in range(done + 1, args.steps + 1):
    while os.path.exists(f"hold-{step}"):
        note("holding", step)
        time.sleep(0.02)
    if os.path.exists(f"crash-{step}"):
        os.remove(f"crash-{step}")
        sys.exit(3)
    print(f"step={step} loss={1 / step:.3f}")
    path = Path(args.out, args.file.format(step=step))
    save(path, step=step, seed=args.seed + step)
    if os.path.exists(f"tear-{step}"):
        os.remove(f"tear-{step}")
        os.truncate(path, 500)
        sys.exit(3)
    for old in Path(args.out).iterdir() if args.prune else ():
        if old != path:
            old.unlink()
    time.sleep(0.02)  # so that the saves' times tell their order
"""
RESUME_ARGS = ("--resume-args", "--resume {checkpoint}")


def trainer(project, *steering):
    for name in steering:
        project.write(name)
    return script(project, TRAINER)


def starts(project):
    path = project.path / "starts.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def started_from(project):
    return [start["from"] for start in starts(project)]


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

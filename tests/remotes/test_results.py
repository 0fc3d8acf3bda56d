import pytest

from guard.provenance import fingerprints
from guard.remotes.transport import RemoteError
from guard.runs.results import MAX_FILE_BYTES

from support import stores
from support.stores import model_bytes
from support.transfers import make_run, pull, pulled_run, push, rewrite, save, snapshot

SECRET = "s3cr3t-value-42"


def results_of(run):
    files = (path for path in run.output_dir.rglob("*") if path.is_file())
    return {str(path.relative_to(run.output_dir)): path.read_bytes() for path in files}


def test_which_knows_a_result_as_the_run_left_it_and_a_sweep_is_pushed_with_it(project):
    project.write("train.py", "import sys; open(sys.argv[1] + '/score.txt', 'w').write('0.9')")
    project.guard("exec", "train.py", "{output_dir}")
    (project.latest / "output/score.txt").rename(project.path / "moved")
    [origin] = project.json("which", "moved")
    assert origin["path"] == str(project.latest / "output/score.txt")
    for name in "ab":
        stores.save(make_run(project.runs_dir, name, sweep="s").output_dir / "r.csv", b"1,2")
    stores.make_run(project.runs_dir, "waiting", "queued", sweep="s")
    pushed = project.json("push", "--sweep", "s", "./backup")
    assert [run["results"] for run in pushed] == [["output/r.csv"]] * 2


def test_small_results_travel_without_their_secrets(tmp_path):
    run, remote = make_run(tmp_path / "here"), tmp_path / "remote"
    save(run, model_bytes(1))
    fingerprints.note(run, [SECRET])
    for name, data in {
        "plots/loss.png": b"\x89PNG\0",
        "args.txt": f"used {SECRET}".encode(),
        "args.pkl": b"\x80" + SECRET.encode(),
        "cp1252.log": b"caf\xe9 https://me:pa55w0rd@example.invalid/",
        "host.pem": b"key",
        "large.csv": b"x" * (MAX_FILE_BYTES + 1),
        ".env": b"A=1",
    }.items():
        stores.save(run.output_dir / name, data).chmod(0o600)
    (run.output_dir / "link").symlink_to(run.log_file)
    pushed = push(run, remote)
    assert (pushed.redacted, pushed.over_limits) == (["output/args.txt"], ["output/large.csv"])
    assert "args.pkl, output/cp1252.log, output/host.pem" in pushed.problems[0]
    assert not any(path.startswith("output/") for path in snapshot(remote)["files"])
    copy = pulled_run(remote, tmp_path / "there")
    assert results_of(copy) == {"args.txt": b"used <redacted>", "plots/loss.png": b"\x89PNG\0"}
    assert (copy.output_dir / "args.txt").stat().st_mode & 0o777 == 0o600
    assert not (push(run, remote).changed or pull(remote, run.runs_dir).differing)
    assert "output/args.pkl" in push(run, remote, everything=True).results


def test_a_pull_adds_later_results_and_overwrites_none(tmp_path):
    run, remote, there = make_run(tmp_path / "here"), tmp_path / "remote", tmp_path / "there"
    push(run, remote)
    rewrite(remote, lambda revision, _: revision.pop("results"))  # as earlier releases wrote it
    copy = pulled_run(remote, there)
    for name in ("a", "b", "linked/c"):
        stores.save(run.output_dir / name, b"theirs")
    assert push(run, remote).changed
    stores.save(copy.output_dir / "a", b"mine")
    (copy.output_dir / "linked").symlink_to(tmp_path)
    assert pull(remote, there).differing == ["output/a", "output/linked/c"]
    assert results_of(copy) == {"a": b"mine", "b": b"theirs"}
    rewrite(remote, lambda r, _: r["results"].update({"output/../../x": r["results"]["output/a"]}))
    with pytest.raises(RemoteError, match="not safe"):
        pull(remote, there)

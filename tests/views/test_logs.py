import subprocess

from guard.views.logs import read_output

from support.records import make_run, update


def append(run, data):
    with run.log_file.open("ab") as log:
        log.write(data)


def rotate(run):
    run.log_file.replace(run.older_log_file)


def test_both_logs_come_out_byte_for_byte_even_with_a_damaged_manifest(project):
    run = make_run(project)
    run.older_log_file.write_bytes(b"\x1b[31mold\r\xff\x00")
    run.log_file.write_bytes(b"new\r\nno newline")
    run.manifest_file.write_text("{")
    assert project.guard("logs", text=False).stdout == b"\x1b[31mold\r\xff\x00new\r\nno newline"


def test_following_waits_for_the_log_and_ends_with_the_run(project):
    run = make_run(project, state="running")
    follower = project.start("logs", "-f", stdout=subprocess.PIPE)
    append(run, b"one")
    assert follower.stdout.read(3) == b"one"
    append(run, b"two")
    update(run, state="completed")
    assert follower.stdout.read() == b"two"
    assert follower.wait() == 0


def test_following_crosses_rotations_and_says_when_it_was_outrun(project):
    run, gaps = make_run(project, state="running"), []
    output = read_output(run, follow=True, on_gap=lambda: gaps.append(True))
    append(run, b"a")
    assert next(output) == b"a"
    append(run, b"b")
    rotate(run)
    assert next(output) == b"b"
    append(run, b"c")
    assert (next(output), gaps) == (b"c", [])
    for data in (b"d", b"dropped", b"e"):
        append(run, data)
        rotate(run)
    append(run, b"f")
    update(run, state="completed")
    assert (b"".join(output), gaps) == (b"def", [True])


def test_a_reader_that_leaves_early_gets_no_complaint(project):
    make_run(project).log_file.write_bytes(b"x" * 4_000_000)
    logs = project.start("logs", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    logs.stdout.read(1)
    logs.stdout.close()
    assert logs.stderr.read() == b""

import os
import signal
import subprocess
import sys

import pytest

from guard.core.units import MIB
from guard.remotes.format import PACK_BYTES
from guard.runs.run import RunFolder

from support import servers
from support.resumable import contents, trainer
from support.transfers import held_bytes, make_run, save


@pytest.fixture
def home(project, tmp_path):
    project.env = servers.without_credentials(project.env) | {"HOME": str(tmp_path / "home")}
    return tmp_path / "home"


@pytest.fixture
def sshd(tmp_path):
    if not os.path.exists(servers.SSHD):
        pytest.skip("needs Debian's openssh-server")
    (tmp_path / "sshd").mkdir()
    server = servers.Sshd(tmp_path / "sshd")
    yield server
    server.close()


@pytest.fixture
def sftp(sshd, home, tmp_path):
    relay = servers.Relay(sshd.port)
    sshd.introduce(home, relay.port)
    yield relay, f"sftp://{sshd.user}@127.0.0.1:{relay.port}{tmp_path}/remote"
    relay.close()


@pytest.fixture(scope="module")
def s3_port(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3(project, home, s3_port, tmp_path):
    relay = servers.Relay(s3_port)
    project.env |= servers.s3_environment(home, relay.port)
    yield relay, f"s3://runs/{tmp_path.name}"
    relay.close()


def one_line(project, *words):
    said = project.guard(*words, expect=1).stderr
    assert said.count("\n") == 1, said
    return said.strip()


@pytest.mark.parametrize("kind", ["sftp", "s3"])
def test_a_transfer_that_is_cut_carries_on_where_it_broke_off(project, tmp_path, request, kind):
    relay, url = request.getfixturevalue(kind)
    run, data = make_run(project.runs_dir), os.urandom(PACK_BYTES + 4 * MIB)
    save(run, data)
    elsewhere = tmp_path / "elsewhere"
    pull = ("pull", "train", url, "--runs-dir", elsewhere)

    relay.budget_bytes = PACK_BYTES + 2 * MIB
    assert "cannot reach" in one_line(project, "push", url)
    relay.budget_bytes = float("inf")
    assert not [*tmp_path.glob("remote/runs/*")]
    assert project.json("push", url)[0]["sent_bytes"] < 5 * MIB

    relay.budget_bytes = relay.refill_bytes = PACK_BYTES + 2 * MIB
    relay.passed_bytes = relay.cuts = 0
    project.guard(*pull)
    assert relay.cuts == 1
    assert relay.passed_bytes < len(data) + 4 * MIB
    assert held_bytes(RunFolder(elsewhere / run.id)) == [data]


def test_a_run_is_mirrored_to_s3_and_its_record_has_no_key(project, s3):
    _, url = s3
    assert "warning" not in project.guard("exec", "--push", url, trainer(project)).stderr
    [pushed] = project.json("push", url)
    assert (pushed["sent_bytes"], [c["step"] for c in pushed["checkpoints"]]) == (0, [3])
    assert servers.S3_SECRET.encode() not in b"".join(contents(project.runs_dir).values())


def test_a_host_key_that_is_unknown_or_has_changed_is_refused(project, sftp, home, tmp_path):
    relay, url = sftp
    make_run(project.runs_dir)
    known_hosts = home / ".ssh/known_hosts"
    known_hosts.write_text("@cert-authority *.example.org ssh-ed25519 AAAA\n")
    assert "is not a known one" in one_line(project, "push", url)
    known_hosts.write_text(f"[127.0.0.1]:{relay.port} {servers.make_key(tmp_path / 'other')}")
    assert "is not the one in known_hosts" in one_line(project, "push", url)
    assert not (tmp_path / "remote").exists()


def test_a_wrong_key_is_refused_and_ssh_config_names_the_right_one(project, sshd, home, tmp_path):
    sshd.introduce(home, sshd.port)
    (home / ".ssh/id_ed25519").unlink()
    servers.make_key(home / ".ssh/id_ed25519")
    config = f"Host lab\n HostName 127.0.0.1\n Port {sshd.port}\n User {sshd.user}\n"
    (home / ".ssh/config").write_text(config)
    make_run(project.runs_dir)
    url = f"sftp://lab{tmp_path}/remote"
    assert "accepted no key" in one_line(project, "push", url)
    (home / ".ssh/config").write_text(f"{config} IdentityFile {sshd.folder}/user\n")
    project.guard("push", url)
    assert [*tmp_path.glob("remote/runs/*.snapshot")]


def test_wrong_s3_keys_get_one_line_without_them(project, home):
    """moto takes any key, so this is the answer that S3 documents for a wrong one."""
    body = b"<Error><Code>SignatureDoesNotMatch</Code><Message>made-up-key</Message></Error>"
    relay = servers.Relay(0)
    relay.answer = b"HTTP/1.1 403 Forbidden\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    project.env |= servers.s3_environment(home, relay.port)
    make_run(project.runs_dir)
    line = one_line(project, "push", "s3://runs")
    assert "refused the credentials" in line
    assert "made-up" not in line
    relay.close()


def test_with_no_s3_keys_no_metadata_service_is_asked(project, home):
    service = servers.Relay(0)
    service.answer = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
    address = f"http://127.0.0.1:{service.port}"
    project.env |= {"AWS_ENDPOINT_URL": address, "AWS_EC2_METADATA_SERVICE_ENDPOINT": address}
    make_run(project.runs_dir)
    assert "no S3 credentials" in one_line(project, "push", "s3://runs")
    assert service.connections == 0
    service.close()


def test_a_missing_extra_says_what_to_install(project, tmp_path):
    """None in `sys.modules` makes an import fail as if the module were not installed."""
    hidden = "import sys; sys.modules.update(paramiko=None)"
    (tmp_path / "sitecustomize.py").write_text(hidden)
    project.env["PYTHONPATH"] = str(tmp_path)
    assert one_line(project, "pull", "sftp://127.0.0.1:1/runs").endswith('pip install ".[sftp]"')


def test_a_fetch_leaves_no_thread_through_which_sigterm_would_kill_guard(project, s3):
    _, url = s3
    save(run := make_run(project.runs_dir), os.urandom(100))
    project.guard("push", url)
    code = f"""
import os, signal
from guard.cli.run_options import fetch, open_session
fetch({{"runs-dir": "elsewhere", "remote": "{url}"}}, "{run.id}")
with open_session({{}}) as session:
    os.kill(os.getpid(), signal.SIGTERM)
    session.wait(60)
"""
    env = project.env | {"OMP_NUM_THREADS": "2"}  # so that numpy starts one, as it does for users
    done = subprocess.run([sys.executable, "-c", code], cwd=project.path, env=env)
    assert done.returncode == 128 + signal.SIGTERM

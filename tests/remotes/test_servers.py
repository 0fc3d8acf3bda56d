import hashlib
import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from guard.core.units import MIB
from guard.remotes.format import PACK_BYTES
from guard.remotes.sftp import connect as connect_sftp
from guard.remotes.transport import RemoteError
from guard.runs.run import RunFolder

from support import servers
from support.resumable import contents, trainer
from support.sysfs import write_tree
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
@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.parametrize("place", ["before", "after", "another file", "RevokedHostKeys"])
def test_a_revoked_host_key_is_refused_though_it_is_also_known(
    sshd, home, tmp_path, monkeypatch, place
):
    sshd.introduce(home, sshd.port)
    known, revoked = (home / ".ssh/known_hosts").read_text(), f"@revoked\t*  {sshd.host_key}"
    files = {
        "before": {"known_hosts": revoked + known},
        "after": {"known_hosts": known + revoked},
        "another file": {"config": "GlobalKnownHostsFile ~/.ssh/all\n", "all": revoked},
        "RevokedHostKeys": {"config": "RevokedHostKeys ~/.ssh/old\n", "old": sshd.host_key},
    }
    write_tree(home / ".ssh", files[place])
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    with pytest.raises(RemoteError, match="is revoked"):
        connect_sftp(f"sftp://{sshd.user}@127.0.0.1:{sshd.port}{tmp_path}/remote")


def test_a_private_object_is_private_on_the_server(sshd, home, tmp_path, monkeypatch):
    sshd.introduce(home, sshd.port)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    url = f"sftp://{sshd.user}@127.0.0.1:{sshd.port}{tmp_path}/remote"
    with closing(connect_sftp(url)) as transport:
        transport.write([("private", b"a")], 0o600)
    assert (tmp_path / "remote/private").stat().st_mode & 0o777 == 0o600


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


@pytest.mark.slow
@pytest.mark.parametrize("login", ["session token", "single sign-on", "program", "failing program"])
def test_an_expired_s3_login_is_not_called_an_unreachable_server(project, home, login):
    body = b"<Error><Code>ExpiredToken</Code></Error>"
    relay = servers.Relay(0)
    relay.answer = b"HTTP/1.1 400 Bad Request\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    project.env |= servers.s3_environment(home, relay.port)
    past = "2020-01-01T00:00:00Z"
    keys = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": past}
    profiles = {
        "single sign-on": "sso_session = lab\nsso_account_id = 1\nsso_role_name = r\n"
        f"[sso-session lab]\nsso_region = us-east-1\nsso_start_url = http://127.0.0.1:{relay.port}",
        "program": f"credential_process = cat {home}/keys.json",
        "failing program": "credential_process = false",
    }
    if login in profiles:
        del project.env["AWS_ACCESS_KEY_ID"], project.env["AWS_SECRET_ACCESS_KEY"]
        token = f".aws/sso/cache/{hashlib.sha1(b'lab').hexdigest()}.json"
        files = {
            ".aws/config": f"[default]\n{profiles[login]}",
            token: json.dumps({"accessToken": "made-up", "expiresAt": past}),
            "keys.json": json.dumps(keys),
        }
        write_tree(home, files)
    make_run(project.runs_dir)
    assert "login has expired" in one_line(project, "push", "s3://runs")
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


@pytest.mark.slow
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

"""An sshd and an S3 server on loopback, and a relay in front of them that cuts connections."""

import getpass
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager, suppress

from support.waiting import wait_for

SSHD = "/usr/sbin/sshd"
S3_SECRET = "made-up-secret-4f9a1c"
_MOTO = """
import sys
from moto.server import create_backend_app
from werkzeug.serving import make_server
server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
print(server.server_port, flush=True)
server.serve_forever()
"""


def s3_environment(home, port):
    """All that the SDK may find out, so that it looks nowhere else."""
    return {
        "HOME": str(home),
        "AWS_ACCESS_KEY_ID": "made-up-key",
        "AWS_SECRET_ACCESS_KEY": S3_SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }


def without_credentials(environment):
    return {
        name: value
        for name, value in environment.items()
        if not (name.startswith(("AWS_", "SSH_", "BOTO_")) or name.lower().endswith("_proxy"))
    }


@contextmanager
def s3_server(home):
    """Yield the port of moto's server, which has the bucket `runs`."""
    env = without_credentials(os.environ) | s3_environment(home, 1)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", _MOTO], env=env, **pipes) as server:
        try:
            port = int(server.stdout.readline())
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(urllib.request.Request(f"http://127.0.0.1:{port}/runs", method="PUT"))
            yield port
        finally:
            server.kill()


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text()


class Sshd:
    """Lets in the user who runs the tests, for SFTP alone, with the key `folder/user`."""

    def __init__(self, folder):
        self.folder, self.user = folder, getpass.getuser()
        self.host_key = make_key(folder / "host")
        make_key(folder / "user")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        (folder / "config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nPidFile {folder}/pid\n"
            f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nUsePAM no\nUseDNS no\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\nDisableForwarding yes\n"
            "Subsystem sftp internal-sftp\nForceCommand internal-sftp\n"
        )
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # as its service would
        self._process = subprocess.Popen(
            [SSHD, "-D", "-f", folder / "config", "-E", folder / "log"]
        )
        wait_for((folder / "pid").exists)

    def introduce(self, home, port):
        """Give `home` the key, and the knowledge of this server at that port."""
        (home / ".ssh").mkdir(parents=True, exist_ok=True)
        (home / ".ssh/id_ed25519").write_bytes((self.folder / "user").read_bytes())
        (home / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{port} {self.host_key}")

    def close(self):
        self._process.terminate()
        self._process.wait()


class Relay:
    """Passes connections on to a port, and counts their bytes.

    Once `budget_bytes` have passed it cuts them all, and goes down unless `refill_bytes` is set.
    With `answer`, it says that to every connection instead.
    """

    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.budget_bytes, self.refill_bytes, self.answer = float("inf"), 0, None
        self.passed_bytes = self.cuts = self.connections = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        _hang_up(self._listener)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError):
            if self.answer is not None:
                while client.recv(1 << 16):
                    client.sendall(self.answer)
            elif self.budget_bytes > 0:
                with socket.create_connection(self._target) as server:
                    for end in (client, server):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    back = threading.Thread(target=self._pump, args=(server, client), daemon=True)
                    back.start()
                    self._pump(client, server)
                    back.join()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                self.budget_bytes -= len(data)
                if self.budget_bytes <= 0:
                    self.budget_bytes = self.refill_bytes
                    self.cuts += 1
                    break
                self.passed_bytes += len(data)
                sink.sendall(data)
        _hang_up(source)
        _hang_up(sink)


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)

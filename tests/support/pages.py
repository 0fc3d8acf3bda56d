"""Runs with long histories, `guard serve`, and reading the pages that guard makes of them."""

import json
import subprocess
from html.parser import HTMLParser
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import parse_qs, urlencode, urlsplit

from guard.core import clock, jsonio
from guard.core.units import GIB
from guard.metrics import history
from guard.metrics.history import Point
from guard.runs.records import Attempt, Gpu

from support.records import make_run, update

START_S = 1_790_000_000
HOSTILE = '</svg></title><script src="//x.invalid/a"></script> $\\frac{$ &amp; _模型'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(text)

    @property
    def text(self):
        return " ".join(" ".join(text for _, text in self.texts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else "", data))


def started_run(project, name="train", state="completed", **fields):
    attempts = [Attempt(number=1, started_at=clock.stamp(START_S))]
    return make_run(project, name, state, attempts=attempts, **fields)


def status_line(at_s, state="running", attempt=1, watts=(300.0,), **fields):
    gpus = [Gpu(uuid=f"GPU-{n}", temperature_c=60.0, power_w=w) for n, w in enumerate(watts)]
    time = clock.stamp(START_S + at_s)
    return {
        "time": time,
        "attempt": attempt,
        "state": state,
        "ram_bytes": GIB,
        "gpus": gpus,
    } | fields


def log(run, name, values, first_step=0, **fields):
    """A value for each step and second."""
    points = [
        Point(step=step, values={name: value}, time_s=START_S + step, source="logged", **fields)
        for step, value in enumerate(values, first_step)
    ]
    history.append(run, points)
    last = jsonio.to_plain(points[-1].values)
    update(run, metrics=run.read_manifest().metrics | last)


def sweep_of(project, rates=("0.1", "0.2"), seeds=range(3)):
    """Each run's val_loss is `lr + seed`, ten times."""
    runs = []
    for lr in rates:
        for seed in seeds:
            params = {"lr": lr, "seed": str(seed)}
            runs.append(started_run(project, f"s,lr={lr},seed={seed}", sweep="s", params=params))
            log(runs[-1], "val_loss", [float(lr) + seed] * 10)
    return runs


class Answer(NamedTuple):
    status: int
    headers: dict
    body: str


class Server:
    def __init__(self, project, *options, port=0, **popen):
        pipes = {"stdout": subprocess.PIPE, "text": True}
        self.process = project.start("serve", "--port", port, *options, **pipes | popen)
        self.address = self.process.stdout.readline().strip()
        parts = urlsplit(self.address)
        self.port, [self.token] = parts.port, parse_qs(parts.query)["token"]

    def url(self, path="/", **query):
        return f"http://127.0.0.1:{self.port}{self._target(path, query)}"

    def ask(self, path="/", method="GET", headers=(), **query):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=100)
        connection.request(method, self._target(path, query), headers=dict(headers))
        with connection.getresponse() as response:
            return Answer(response.status, response.headers, response.read().decode())

    def text(self, path="/", **query):
        answer = self.ask(path, **query)
        assert answer.status == 200, answer.body
        return Page(answer.body).text

    def charts(self, path="", **query):
        return {c["title"]: c for c in json.loads(self.ask(f"{path}/charts", **query).body)}

    def stop(self):
        self.process.terminate()
        return self.process.wait()

    def _target(self, path, query):
        pairs = {key.replace("_", "-"): value for key, value in query.items()}
        return f"{path}?{urlencode({'token': self.token} | pairs, doseq=True)}"

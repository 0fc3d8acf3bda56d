import re
import shutil
import subprocess
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from guard.core.units import GIB

from support.job_queue import QueueHarness, UniqueCards
from support.project import Project
from support.waiting import wait_for

AWKWARD = 'a "b" \\ {c}'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("exporter")
    harness = QueueHarness(project := Project(home))
    cards = UniqueCards(project, home)
    cards.set(0, name=AWKWARD, temperature=61, power_w=None, utilization=25)
    line = """echo '{"step": 3, "loss": 0.5}' >> "$GUARD_METRICS_FILE"; exec sleep 600"""
    try:
        harness.submit("a", command=["sh", "-c", line])
        harness.submit("b")
        harness.start_daemon("--metrics", "0")
        wait_for(lambda: project.status().get("metrics") and harness.status().users)
        address = re.search(r"http://\S+", harness.log)[0]
        yield harness, build_opener(ProxyHandler({})).open(address).read().decode()
    finally:
        project.close()


def listening(harness):
    connections = psutil.Process(harness.daemon.pid).net_connections()
    return [connection.laddr for connection in connections if connection.status == "LISTEN"]


def test_metrics_tell_of_the_cards_the_queue_and_the_runs_and_omit_what_is_unknown(served):
    harness, text = served
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def values(name, **labels):
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    assert values("guard_gpu_temperature_celsius", model=AWKWARD) == [61]
    assert values("guard_gpu_memory_bytes") == [24 * GIB]
    assert values("guard_gpu_utilization_ratio") == [0.25]
    assert values("guard_gpu_in_use") == values("guard_queue_jobs", state="queued") == [1]
    assert values("guard_gpu_power_watts") == []
    assert values("guard_run_state", run=harness.ids["a"], state="running") == [1]
    assert values("guard_run_metric", run=harness.ids["a"], metric="loss") == [0.5]


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_promtool_finds_nothing_to_complain_of(served):
    command = ["promtool", "check", "metrics"]
    done = subprocess.run(command, input=served[1], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_metrics_are_on_loopback_and_only_when_asked_for(served, project, harness):
    [(host, port)] = listening(served[0])
    assert host == "127.0.0.1"
    assert "already in use" in project.guard("daemon", "--metrics", port, expect=1).stderr
    assert "not a port" in project.guard("daemon", "--metrics", "99999", expect=2).stderr
    harness.start_daemon()
    assert listening(harness) == []

"""The daemon's Prometheus endpoint. A scrape only reads files, so it never delays a job."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from guard.core import clock
from guard.core.errors import GuardError
from guard.core.text import printable
from guard.daemon.gpus import find_live_runs
from guard.daemon.queue import Queue
from guard.daemon.queue_commands import list_jobs
from guard.daemon.status import MachineStatus, read_status
from guard.runs.records import LIVE_STATES, Gpu, Status

_HELP = {
    "sample_timestamp_seconds": "When the daemon last sampled the machine.",
    "machine_memory_bytes": "The RAM of the machine or container.",
    "machine_memory_available_bytes": "How much of that RAM is available.",
    "machine_cpu_ratio": "The load of all the cores together.",
    "gpu_up": "1 if the card answers.",
    "gpu_in_use": "1 if a job or a program has the card.",
    "gpu_temperature_celsius": "The card's temperature.",
    "gpu_memory_bytes": "The card's memory.",
    "gpu_memory_used_bytes": "How much of the card's memory is used.",
    "gpu_memory_reserved_bytes": "How much of it the jobs that share the card have reserved.",
    "gpu_sharing_jobs": "How many jobs share the card.",
    "gpu_power_watts": "The power that the card draws.",
    "gpu_utilization_ratio": "The share of the time that the card is working.",
    "queue_jobs": "The jobs in the queue, by state.",
    "run_state": "1 for the state that a live run is in, and 0 for the others.",
    "run_elapsed_seconds": "The time since the run's attempt started.",
    "run_paused_seconds": "How much of that time it was paused.",
    "run_memory_bytes": "The RAM that the run holds.",
    "run_gpu_memory_bytes": "The memory that the run holds on a card.",
    "run_checkpoint_timestamp_seconds": "When the run's newest checkpoint was written.",
    "run_metric": "The last value of a metric that the run logged.",
}

_Sample = tuple[str, dict[str, str], float | None]  # name, labels, value; None is left out


def serve_metrics(state: Path, host: str, port: int) -> str:
    """Start the HTTP server on a thread, and return its URL. Raises GuardError."""
    registry = CollectorRegistry()
    registry.register(_FileCollector(state))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise GuardError(f"cannot serve metrics on {host}, port {port}: {why}") from None
    return f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"


class _FileCollector(Collector):
    def __init__(self, state: Path) -> None:
        self._state = state

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families: dict[str, GaugeMetricFamily] = {}
        for name, labels, value in self._samples():
            if value is not None:
                if name not in families:
                    families[name] = GaugeMetricFamily(
                        f"guard_{name}", _HELP[name], labels=[*labels]
                    )
                families[name].add_metric([printable(text) for text in labels.values()], value)
        yield from families.values()

    def _samples(self) -> Iterator[_Sample]:
        if machine := read_status(self._state):
            yield from _machine_samples(machine)
        counts = Counter(job.state for job in list_jobs(Queue(self._state).entries(), machine))
        for state in ("started", "parked", "queued", "held"):
            yield "queue_jobs", {"state": state}, counts[state]
        statuses = filter(None, (live.run.read_status() for live in find_live_runs()))
        for status in {status.run_id: status for status in statuses}.values():
            yield from _run_samples(status)


def _machine_samples(status: MachineStatus) -> Iterator[_Sample]:
    yield "sample_timestamp_seconds", {}, clock.epoch_s(status.time)
    yield "machine_memory_bytes", {}, status.ram_total_bytes
    yield "machine_memory_available_bytes", {}, status.ram_available_bytes
    yield "machine_cpu_ratio", {}, _ratio(status.cpu_percent)
    for gpu in status.gpus:
        yield from _gpu_samples(gpu, status)


def _gpu_samples(gpu: Gpu, status: MachineStatus) -> Iterator[_Sample]:
    labels = {"uuid": gpu.uuid, "gpu": str(gpu.index), "model": gpu.name or ""}
    yield "gpu_up", labels, not gpu.lost
    yield "gpu_in_use", labels, gpu.uuid in status.users
    yield "gpu_temperature_celsius", labels, gpu.temperature_c
    yield "gpu_memory_bytes", labels, gpu.vram_total_bytes
    yield "gpu_memory_used_bytes", labels, gpu.vram_used_bytes
    reservations = status.reservations.get(gpu.uuid, {})
    yield "gpu_memory_reserved_bytes", labels, sum(reservations.values())
    yield "gpu_sharing_jobs", labels, len(reservations)
    yield "gpu_power_watts", labels, gpu.power_w
    yield "gpu_utilization_ratio", labels, _ratio(gpu.utilization_percent)


def _run_samples(status: Status) -> Iterator[_Sample]:
    run = {"run": status.run_id}
    for state in sorted(LIVE_STATES - {"queued"}):
        yield "run_state", run | {"state": state}, status.state == state
    yield "run_elapsed_seconds", run, status.elapsed_s
    yield "run_paused_seconds", run, status.paused_s
    yield "run_memory_bytes", run, status.ram_bytes
    for gpu in status.gpus:
        yield "run_gpu_memory_bytes", run | {"uuid": gpu.uuid}, gpu.vram_bytes
    if status.checkpoint:
        yield "run_checkpoint_timestamp_seconds", run, clock.epoch_s(status.checkpoint.written_at)
    for name, value in status.metrics.items():
        yield "run_metric", run | {"metric": name}, float(value)


def _ratio(percent: float | None) -> float | None:
    return None if percent is None else percent / 100

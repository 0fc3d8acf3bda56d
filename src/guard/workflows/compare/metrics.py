"""Which metrics are results, and the first step at which two runs logged different ones."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from functools import cache
from operator import itemgetter

from guard.metrics import names
from guard.metrics.history import read_history
from guard.provenance.secret_names import words
from guard.runs.folder import RunFolder
from guard.workflows.compare.fields import Fields, same
from guard.workflows.compare.findings import Difference, MetricParting
from guard.workflows.compare.subjects import Subject

# A metric with one of these in its name tells of the machine, and differs on every run.
_SPEED_WORDS = {
    *("time", "runtime", "walltime", "timestamp", "duration", "elapsed", "eta", "latency"),
    *("s", "ms", "sec", "secs", "second", "seconds", "dt", "speed", "throughput", "fps", "mfu"),
    *("mem", "memory", "ram", "vram", "flos", "flops", "tflops"),
}
_COUNTERS = {"step", "global_step", "epoch", "iter", "iteration"}
_MOST_UNANSWERED = 50_000  # values of one run that wait for the other's; it bounds the memory

_Pending = OrderedDict[tuple[int, str], float]


def is_result(name: str) -> bool:
    """`memory_acc` and `time_mae` are; `acc_time` is not."""
    ends_as_one = any(map(names.is_result, names.words(name)[-1:]))
    return "loss" in name.lower() or ends_as_one or _SPEED_WORDS.isdisjoint(words(name))


def final_differences(a: Subject, b: Subject, fields: Fields) -> list[Difference]:
    def by_default(name: str) -> bool:
        return is_result(name) and not any(_is_of_one_attempt(s, name) for s in (a, b))

    return fields.differences(a.metrics, b.metrics, by_default)


def _is_of_one_attempt(subject: Subject, name: str) -> bool:
    """Hugging Face's closing `train_loss` leaves out the steps from before a resume."""
    was_resumed = subject.manifest is not None and len(subject.manifest.attempts) > 1
    is_closing = any(other.endswith("train_runtime") for other in subject.metrics)
    return was_resumed and is_closing and name.endswith("train_loss")


def shares_results(a: Subject, b: Subject, fields: Fields) -> bool:
    """Whether both have a final metric that counts, and says more than how long they ran."""
    return any(
        fields.counts(name, is_result(name)) and name.partition(".")[2] not in _COUNTERS
        for name in a.metrics.keys() & b.metrics.keys()
    )


def first_parting(a: Subject, b: Subject, fields: Fields) -> MetricParting | None:
    """Among the values that both logged at the same step."""
    if not a.run or not b.run:
        return None
    counts = cache(lambda name: fields.counts(f"metrics.{name}", is_result(name)))
    unanswered: tuple[_Pending, _Pending] = (OrderedDict(), OrderedDict())
    first: MetricParting | None = None
    for step, side, name, value in heapq.merge(
        _logged(a.run, 0), _logged(b.run, 1), key=itemgetter(0)
    ):
        if not counts(name) or (first and step >= first.step):
            continue
        if (step, name) not in unanswered[1 - side]:
            unanswered[side][step, name] = value
            if len(unanswered[side]) > _MOST_UNANSWERED:
                unanswered[side].popitem(last=False)
        elif not same(other := unanswered[1 - side].pop((step, name)), value):
            values = (other, value) if side else (value, other)
            first = MetricParting(step=step, name=name, a=values[0], b=values[1])
    return first


def _logged(run: RunFolder, side: int) -> Iterator[tuple[int, int, str, float]]:
    for point in read_history(run):
        if point.step is not None:
            yield from ((point.step, side, *entry) for entry in point.values.items())

"""How two runs' inputs differ, and which of the differences only say where they wrote.

Which metrics are results, and the first step at which two runs logged different ones.
"""

import heapq
import os
from collections import OrderedDict
from collections.abc import Iterator
from functools import cache
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from guard.core.errors import GuardError
from guard.launch.recorded_code import Scratch, root_of
from guard.metrics import names
from guard.metrics.history import read_history
from guard.provenance.code import is_script
from guard.provenance.redaction import redact_text
from guard.provenance.secret_names import words
from guard.runs.run import RunFolder
from guard.verify.fields import FieldFilter, same
from guard.verify.findings import Difference, FirstMetricDifference
from guard.verify.sides import Side

_REVISION = ("code.commit", "code.uncommitted")
_PLACEHOLDERS = ("{output_dir}", "{checkpoint}", "{run_id}")

# A metric with one of these in its name tells of the machine, and differs on every run.
_SPEED_WORDS = {
    *("time", "runtime", "walltime", "timestamp", "duration", "elapsed", "eta", "latency"),
    *("s", "ms", "sec", "secs", "second", "seconds", "dt", "speed", "throughput", "fps", "mfu"),
    *("mem", "memory", "ram", "vram", "flos", "flops", "tflops"),
}
_COUNTERS = {"step", "global_step", "epoch", "iter", "iteration"}
_MAX_UNANSWERED = 50_000  # values of one run that wait for the other's; it bounds the memory

_Pending = OrderedDict[tuple[int, str], float]


class InputFindings(Struct):
    differences: list[Difference]
    notes: list[str]
    code_diff: str | None = None


def compare_inputs(a: Side, b: Side, fields: FieldFilter, *, with_diff: bool) -> InputFindings:
    if not a.fields or not b.fields:  # a lone checkpoint has no inputs to differ in
        return InputFindings([], [])
    counted = a.fields | b.fields

    def by_default(name: str) -> bool:
        is_place = name.startswith("config.") and all(_is_own_place(s, name) for s in (a, b))
        return counted[name.partition(".")[0]] and not is_place

    differences = fields.differences(a.inputs, b.inputs, by_default)
    found = InputFindings([d for d in differences if not _says_nothing(d, a, b)], [])
    if a.run and b.run and any(d.field in _REVISION for d in differences):
        try:
            files, found.code_diff = _compare_code(a, b, fields, with_diff)
            found.differences = files + [d for d in found.differences if d.field not in _REVISION]
        except GuardError as error:
            found.notes.append(f"the code could not be compared file by file: {error}")
    return found


def _is_own_place(subject: Side, name: str) -> bool:
    """Whether the setting, if it has it, only says where its own checkpoints are."""
    value = subject.inputs.get(name)
    if not isinstance(value, str):
        return value is None
    if any(mark in value for mark in _PLACEHOLDERS):
        return True
    cwd = Path(subject.manifest.cwd if subject.manifest else "").absolute()
    place = Path(os.path.normpath(cwd / os.path.expanduser(value)))
    if cwd.is_relative_to(place):
        return False
    return any(saved.path.is_relative_to(place) for saved in subject.checkpoints) or bool(
        subject.run and place.is_relative_to(subject.run.path)
    )


def _says_nothing(difference: Difference, a: Side, b: Side) -> bool:
    """The seed again, as a key of the config; or the same data under another name."""
    name = difference.field
    if name.startswith("config.") and "seed" in name.lower():
        return (difference.a, difference.b) == (a.inputs.get("seed"), b.inputs.get("seed"))
    return bool(a.run) and name.startswith("data.") and _data(a) == _data(b)


def _data(subject: Side) -> list[object]:
    return [value for name, value in subject.inputs.items() if name.startswith("data.")]


def _compare_code(
    a: Side, b: Side, fields: FieldFilter, with_diff: bool
) -> tuple[list[Difference], str | None]:
    """By what the files held, so changes that were committed between the runs are no difference."""
    assert a.run and a.manifest and b.run and b.manifest
    with TemporaryDirectory(prefix="guard-diff-") as folder:
        scratch = Scratch(Path(folder), root_of(a.manifest), root_of(b.manifest))
        trees = scratch.tree(a.run, a.manifest), scratch.tree(b.run, b.manifest)
        listing = os.fsdecode(scratch.git("diff-tree", "-r", "-z", *trees))
        diff = scratch.git("diff-tree", "-r", "--patch", *trees) if with_diff else b""
    text = redact_text(diff.decode(errors="surrogateescape"))
    return list(_changed_files(listing.split("\0")[:-1], fields)), text or None


def _changed_files(listing: list[str], fields: FieldFilter) -> Iterator[Difference]:
    for facts, path in zip(listing[::2], listing[1::2], strict=True):
        _, _, old, new, status = facts.split()
        # A file that only one side has and that is not code is, as a rule, an earlier run's output.
        counts = fields.counts(f"code.{path}", status not in "AD" or is_script(path))
        a, b = (blob if blob.strip("0") else None for blob in (old, new))
        yield Difference(field=f"code.{path}", a=a, b=b, counts=counts)


def is_result(name: str) -> bool:
    """`memory_acc` and `time_mae` are; `acc_time` is not."""
    ends_as_one = any(map(names.is_result, names.words(name)[-1:]))
    return "loss" in name.lower() or ends_as_one or _SPEED_WORDS.isdisjoint(words(name))


def final_differences(a: Side, b: Side, fields: FieldFilter) -> list[Difference]:
    def by_default(name: str) -> bool:
        return is_result(name) and not any(_is_of_one_attempt(s, name) for s in (a, b))

    return fields.differences(a.metrics, b.metrics, by_default)


def _is_of_one_attempt(subject: Side, name: str) -> bool:
    """Hugging Face's closing `train_loss` leaves out the steps from before a resume."""
    was_resumed = subject.manifest is not None and len(subject.manifest.attempts) > 1
    is_closing = any(other.endswith("train_runtime") for other in subject.metrics)
    return was_resumed and is_closing and name.endswith("train_loss")


def shares_results(a: Side, b: Side, fields: FieldFilter) -> bool:
    """Whether both have a final metric that counts, and says more than how long they ran."""
    return any(
        fields.counts(name, is_result(name)) and name.partition(".")[2] not in _COUNTERS
        for name in a.metrics.keys() & b.metrics.keys()
    )


def first_parting(a: Side, b: Side, fields: FieldFilter) -> FirstMetricDifference | None:
    """Among the values that both logged at the same step."""
    if not a.run or not b.run:
        return None
    counts = cache(lambda name: fields.counts(f"metrics.{name}", is_result(name)))
    unanswered: tuple[_Pending, _Pending] = (OrderedDict(), OrderedDict())
    first: FirstMetricDifference | None = None
    for step, side, name, value in heapq.merge(
        _logged(a.run, 0), _logged(b.run, 1), key=itemgetter(0)
    ):
        if not counts(name) or (first and step >= first.step):
            continue
        if (step, name) not in unanswered[1 - side]:
            unanswered[side][step, name] = value
            if len(unanswered[side]) > _MAX_UNANSWERED:
                unanswered[side].popitem(last=False)
        elif not same(other := unanswered[1 - side].pop((step, name)), value):
            values = (other, value) if side else (value, other)
            first = FirstMetricDifference(step=step, name=name, a=values[0], b=values[1])
    return first


def _logged(run: RunFolder, side: int) -> Iterator[tuple[int, int, str, float]]:
    for point in read_history(run):
        if point.step is not None:
            yield from ((point.step, side, *entry) for entry in point.values.items())

"""Finds the differences between two sides' inputs and metrics, and which count by default."""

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
from guard.launch.recorded_code import ScratchRepository, root_of
from guard.metrics import names
from guard.metrics.history import read_history
from guard.provenance.code import is_script
from guard.provenance.redaction import redact_text
from guard.provenance.secret_names import words
from guard.runs import markers
from guard.runs.run import RunFolder
from guard.verify.fields import FieldFilter, same
from guard.verify.findings import Difference, FirstMetricDifference
from guard.verify.sides import Side

_REVISION_FIELDS = ("code.commit", "code.uncommitted")
_PLACEHOLDERS = ("{output_dir}", "{checkpoint}", "{run_id}")

# A metric with one of these words in its name measures the machine, and differs on every run.
_SPEED_WORDS = {
    *("time", "runtime", "walltime", "timestamp", "duration", "elapsed", "eta", "latency"),
    *("s", "ms", "sec", "secs", "second", "seconds", "dt", "speed", "throughput", "fps", "mfu"),
    *("mem", "memory", "ram", "vram", "flos", "flops", "tflops"),
}
_COUNTERS = {"step", "global_step", "epoch", "iter", "iteration"}
_MAX_UNMATCHED = 50_000  # values kept while the other run has not logged them; bounds the memory

_Unmatched = OrderedDict[tuple[int, str], float]


class InputFindings(Struct):
    differences: list[Difference]
    notes: list[str]
    code_diff: str | None = None


def compare_inputs(a: Side, b: Side, fields: FieldFilter, *, with_diff: bool) -> InputFindings:
    """Compare code, config, seed, data, packages and hardware. Output paths do not count."""
    if not a.fields or not b.fields:  # a checkpoint without a run has no inputs
        return InputFindings([], [])
    counted = a.fields | b.fields

    def by_default(name: str) -> bool:
        is_output = name.startswith("config.") and all(_is_output_setting(s, name) for s in (a, b))
        is_reported = any(_is_reported(side, name) for side in (a, b))
        is_given = any(name in s.inputs and not _is_reported(s, name) for s in (a, b))
        return counted[name.partition(".")[0]] and not is_output and (is_given or not is_reported)

    differences = fields.differences(a.inputs, b.inputs, by_default)
    found = InputFindings([d for d in differences if not _is_redundant(d, a, b)], [])
    if a.run and b.run and any(d.field in _REVISION_FIELDS for d in differences):
        try:
            files, found.code_diff = _compare_code(a, b, fields, with_diff)
            found.differences = files + [
                d for d in found.differences if d.field not in _REVISION_FIELDS
            ]
        except GuardError as error:
            found.notes.append(f"the code could not be compared file by file: {error}")
    return found


def _is_reported(side: Side, name: str) -> bool:
    """Whether only the agent saw it. Such a setting follows from the code, or from the clock."""
    if name == "seed" and side.run and markers.recorded_seed(side.run.path) is not None:
        return False  # the script gave it to `guard.seed_everything`
    fields = side.manifest.reported_fields if side.manifest else []
    return any(f"{name}.".startswith(f"{field}.") for field in fields)


def _is_output_setting(side: Side, name: str) -> bool:
    """Whether the setting is absent, or only says where this side writes its checkpoints."""
    value = side.inputs.get(name)
    if not isinstance(value, str):
        return value is None
    if any(mark in value for mark in _PLACEHOLDERS):
        return True
    cwd = Path(side.manifest.cwd if side.manifest else "").absolute()
    place = Path(os.path.normpath(cwd / os.path.expanduser(value)))
    if cwd.is_relative_to(place):
        return False
    return any(saved.path.is_relative_to(place) for saved in side.checkpoints) or bool(
        side.run and place.is_relative_to(side.run.path)
    )


def _is_redundant(difference: Difference, a: Side, b: Side) -> bool:
    """Whether it only repeats the seed as a config key, or is the same data under a new name."""
    name = difference.field
    if name.startswith("config.") and "seed" in name.lower():
        return (difference.a, difference.b) == (a.inputs.get("seed"), b.inputs.get("seed"))
    return bool(a.run) and name.startswith("data.") and _data_hashes(a) == _data_hashes(b)


def _data_hashes(side: Side) -> list[object]:
    return [value for name, value in side.inputs.items() if name.startswith("data.")]


def _compare_code(
    a: Side, b: Side, fields: FieldFilter, with_diff: bool
) -> tuple[list[Difference], str | None]:
    """The files that differ between the two working trees, and their diff.

    Contents are compared, not commits, so committing an edit between two runs makes no difference.
    """
    assert a.run and a.manifest and b.run and b.manifest
    with TemporaryDirectory(prefix="guard-diff-") as folder:
        scratch = ScratchRepository(Path(folder), root_of(a.manifest), root_of(b.manifest))
        trees = scratch.tree(a.run, a.manifest), scratch.tree(b.run, b.manifest)
        listing = scratch.listed("diff-tree", "-r", "-z", *trees)
        diff = scratch.run("diff-tree", "-r", "--patch", *trees) if with_diff else b""
    text = redact_text(diff.decode(errors="surrogateescape"))
    return list(_changed_files(listing, fields)), text or None


def _changed_files(listing: list[str], fields: FieldFilter) -> Iterator[Difference]:
    """Parse the output of `git diff-tree -z`."""
    for facts, path in zip(listing[::2], listing[1::2], strict=True):
        _, _, old, new, status = facts.split()
        # A file that is not code, and that only one side has, is usually an earlier run's output.
        counts = fields.counts(f"code.{path}", status not in "AD" or is_script(path))
        a, b = (blob if blob.strip("0") else None for blob in (old, new))
        yield Difference(field=f"code.{path}", a=a, b=b, counts=counts)


def _counts_by_default(name: str) -> bool:
    """Whether a metric is a result, not a speed or memory: `time_mae` is, `acc_time` is not."""
    ends_as_result = any(map(names.is_result, names.words(name)[-1:]))
    return "loss" in name.lower() or ends_as_result or _SPEED_WORDS.isdisjoint(words(name))


def final_metric_differences(a: Side, b: Side, fields: FieldFilter) -> list[Difference]:
    def by_default(name: str) -> bool:
        return _counts_by_default(name) and not any(
            _covers_last_attempt_only(s, name) for s in (a, b)
        )

    return fields.differences(a.metrics, b.metrics, by_default)


def _covers_last_attempt_only(side: Side, name: str) -> bool:
    """Whether it is Hugging Face's final `train_loss`, which omits the steps before a resume."""
    was_resumed = side.manifest is not None and len(side.manifest.attempts) > 1
    is_closing = any(other.endswith("train_runtime") for other in side.metrics)
    return was_resumed and is_closing and name.endswith("train_loss")


def shares_results(a: Side, b: Side, fields: FieldFilter) -> bool:
    """Whether both have a final metric that counts and is not just a step or epoch counter."""
    return any(
        fields.counts(name, _counts_by_default(name)) and name.partition(".")[2] not in _COUNTERS
        for name in a.metrics.keys() & b.metrics.keys()
    )


def first_metric_difference(a: Side, b: Side, fields: FieldFilter) -> FirstMetricDifference | None:
    """The earliest step at which both runs logged the same metric with different values."""
    if not a.run or not b.run:
        return None
    counts = cache(lambda name: fields.counts(f"metrics.{name}", _counts_by_default(name)))
    unmatched: tuple[_Unmatched, _Unmatched] = (OrderedDict(), OrderedDict())
    first: FirstMetricDifference | None = None
    for step, side, name, value in heapq.merge(
        _logged_values(a.run, 0), _logged_values(b.run, 1), key=itemgetter(0)
    ):
        if not counts(name) or (first and step >= first.step):
            continue
        if (step, name) not in unmatched[1 - side]:
            unmatched[side][step, name] = value
            if len(unmatched[side]) > _MAX_UNMATCHED:
                unmatched[side].popitem(last=False)
        elif not same(other := unmatched[1 - side].pop((step, name)), value):
            values = (other, value) if side else (value, other)
            first = FirstMetricDifference(step=step, name=name, a=values[0], b=values[1])
    return first


def _logged_values(run: RunFolder, side: int) -> Iterator[tuple[int, int, str, float]]:
    for point in read_history(run):
        if point.step is not None:
            yield from ((point.step, side, *entry) for entry in point.values.items())

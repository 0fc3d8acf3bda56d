"""The results of a comparison. Their fields are the JSON of `guard verify` and `guard diff`."""

from typing import Any, Literal

from msgspec import Struct

from guard.verify.hashes import FileCheck

CheckpointOutcome = Literal["identical_bytes", "identical_tensors", "different", "undecided"]
Verdict = Literal[CheckpointOutcome, "identical_metrics", "nothing_to_compare"]


class Difference(Struct, kw_only=True):
    """An input, a metric or a non-tensor value that differs. None means that a side lacks it."""

    field: str
    a: Any
    b: Any
    counts: bool  # whether it makes the runs disagree; if not, it is only shown


class TensorDifference(Struct, kw_only=True):
    """How a tensor differs between two checkpoints."""

    name: str
    file: str | None = None  # its file, in a checkpoint of several
    problem: str | None = None  # why the elements could not be compared
    elements: int | None = None
    differing_elements: int | None = None
    non_finite_elements: int | None = None  # of those that differ, NaN or infinite on a side
    max_abs_difference: float | None = None  # among the finite ones


class CheckpointComparison(Struct, kw_only=True):
    """The result for one pair of checkpoints. `a` and `b` are their paths."""

    step: int | None
    a: str
    b: str
    outcome: CheckpointOutcome
    hash_only: str | None = None  # why files that differ could be compared only by hash
    tensors_compared: int = 0
    tensors_differing: int = 0
    tensors: list[TensorDifference] = []  # the first few that differ
    values_differing: int = 0
    values: list[Difference] = []  # the first few, those that count first


class UnpairedCheckpoint(Struct, kw_only=True):
    """A checkpoint with no counterpart on the other side."""

    side: Literal["a", "b"]
    step: int | None
    path: str
    last: bool  # it may be its run's final checkpoint


class FirstMetricDifference(Struct, kw_only=True):
    """The first step at which both runs logged a metric, with different values."""

    step: int
    name: str
    a: Any
    b: Any


class Comparison(Struct, kw_only=True):
    """The result for two runs, folders or checkpoints. `a` and `b` are their labels."""

    a: str
    b: str
    ok: bool
    verdict: Verdict
    first_difference: CheckpointComparison | None
    first_metric_difference: FirstMetricDifference | None
    inputs: list[Difference]
    metrics: list[Difference]
    checkpoints: list[CheckpointComparison]
    unpaired: list[UnpairedCheckpoint]
    notes: list[str]
    code_diff: str | None = None


class VerifiedRun(Struct, kw_only=True):
    """The result of checking one run's files against the hashes in its record."""

    run_id: str
    folder: str  # the paths in `files` are relative to this
    manifest: str
    manifest_sha256: str
    ok: bool
    files: list[FileCheck]
    pruned: int = 0  # how many of its checkpoints `guard prune` deleted


class ResumeCheck(Struct, kw_only=True):
    """The result of `guard replay --interrupt`."""

    from_step: int | None
    unproven: str | None  # why the replay did not test resuming, if it did not


class VerifyReport(Struct, kw_only=True):
    """The result of `guard verify` or `guard replay`."""

    schema_version: int = 1
    guard_version: str
    created_at: str
    ok: bool
    match: list[str]
    ignore: list[str]
    runs: list[VerifiedRun]
    comparisons: list[Comparison]  # of the first run with each of the others
    resume: ResumeCheck | None = None

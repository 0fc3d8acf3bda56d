"""What a comparison finds. These are the JSON of `guard verify` and `guard diff`."""

from typing import Any, Literal

from msgspec import Struct

from guard.verify.hashes import FileCheck

Outcome = Literal["identical_bytes", "identical_tensors", "different", "undecided"]
Verdict = Literal[Outcome, "identical_metrics", "nothing_to_compare"]


class Difference(Struct, kw_only=True):
    """An input, a metric or a plain value in a checkpoint. None stands for a side that lacks it."""

    field: str
    a: Any
    b: Any
    counts: bool  # against agreement; the others are only shown


class TensorDifference(Struct, kw_only=True):
    name: str
    file: str | None = None  # within a folder or a group
    problem: str | None = None  # why the elements could not be set side by side
    elements: int | None = None
    differing_elements: int | None = None
    non_finite_elements: int | None = None  # of those that differ, NaN or infinite on a side
    max_abs_difference: float | None = None  # among the finite ones


class CheckpointComparison(Struct, kw_only=True):
    step: int | None
    a: str
    b: str
    outcome: Outcome
    hash_only: str | None = None  # why differing bytes could not be looked into
    tensors_compared: int = 0
    tensors_differing: int = 0
    tensors: list[TensorDifference] = []  # the first few that differ
    values_differing: int = 0
    values: list[Difference] = []  # the first few, those that count first


class Unpaired(Struct, kw_only=True):
    side: Literal["a", "b"]
    step: int | None
    path: str
    last: bool  # its run ended with it


class FirstMetricDifference(Struct, kw_only=True):
    step: int
    name: str
    a: Any
    b: Any


class Comparison(Struct, kw_only=True):
    a: str
    b: str
    ok: bool
    verdict: Verdict
    first_difference: CheckpointComparison | None
    first_metric_difference: FirstMetricDifference | None
    inputs: list[Difference]
    metrics: list[Difference]
    checkpoints: list[CheckpointComparison]
    unpaired: list[Unpaired]
    notes: list[str]
    code_diff: str | None = None


class VerifiedRun(Struct, kw_only=True):
    """One run's files, against its own record."""

    run_id: str
    folder: str  # which the paths of `files` start from
    manifest: str
    manifest_sha256: str
    ok: bool
    files: list[FileCheck]


class Resume(Struct, kw_only=True):
    """What `guard replay --interrupt` did."""

    from_step: int | None
    unproven: str | None  # why agreement would say nothing of resuming


class VerifyReport(Struct, kw_only=True):
    schema_version: int = 1
    guard_version: str
    created_at: str
    ok: bool
    match: list[str]
    ignore: list[str]
    runs: list[VerifiedRun]
    comparisons: list[Comparison]  # of the first run with each of the others
    resume: Resume | None = None

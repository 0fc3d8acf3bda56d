"""Two subjects side by side, and the verdict on them."""

from guard.workflows.compare.checkpoints import compare_checkpoints
from guard.workflows.compare.fields import Fields
from guard.workflows.compare.findings import (
    CheckpointComparison,
    Comparison,
    Unpaired,
    Verdict,
)
from guard.workflows.compare.inputs import compare_inputs
from guard.workflows.compare.metrics import final_differences, first_parting, shares_results
from guard.workflows.compare.pairing import pair_checkpoints
from guard.workflows.compare.subjects import Subject
from guard.workflows.selection import OnProgress

_AGREEING = ("identical_bytes", "identical_tensors", "identical_metrics")


def check_fields(fields: Fields, subjects: list[Subject]) -> None:
    names = [name for subject in subjects for name in subject.inputs | subject.metrics]
    fields.check(names, [root for subject in subjects for root in subject.fields])


def compare(
    a: Subject, b: Subject, fields: Fields, on_progress: OnProgress, *, with_diff: bool = False
) -> Comparison:
    inputs = compare_inputs(a, b, fields, with_diff=with_diff)
    pairs, unpaired = pair_checkpoints(a.checkpoints, b.checkpoints)
    if a.lone and b.lone:
        pairs, unpaired = list(zip(a.checkpoints, b.checkpoints, strict=False)), []
    checkpoints = [compare_checkpoints((a, x), (b, y), fields, on_progress) for x, y in pairs]
    metrics = final_differences(a, b, fields)
    if any(metric.counts and None not in (metric.a, metric.b) for metric in metrics):
        verdict = _verdict(checkpoints, unpaired, by_metrics="different")
    else:
        agree = shares_results(a, b, fields)
        verdict = _verdict(
            checkpoints, unpaired, "identical_metrics" if agree else "nothing_to_compare"
        )
    if verdict in _AGREEING and (a.ends_unread or b.ends_unread):
        verdict = "undecided"
    ok = verdict in _AGREEING and not any(d.counts for d in inputs.differences + metrics)
    return Comparison(
        a=a.label,
        b=b.label,
        ok=ok,
        verdict=verdict,
        first_difference=next((c for c in checkpoints if c.outcome == "different"), None),
        first_metric_difference=None if ok or a.lone else first_parting(a, b, fields),
        inputs=inputs.differences,
        metrics=metrics,
        checkpoints=checkpoints,
        unpaired=unpaired,
        notes=list(dict.fromkeys(a.notes + b.notes + inputs.notes)),
        code_diff=inputs.code_diff,
    )


def _verdict(
    checkpoints: list[CheckpointComparison], unpaired: list[Unpaired], by_metrics: Verdict
) -> Verdict:
    """On the checkpoints. The final metrics decide only where there are none to compare."""
    outcomes = {checkpoint.outcome for checkpoint in checkpoints}
    if "different" in outcomes:
        return "different"
    if not checkpoints:
        return "undecided" if unpaired and by_metrics == "identical_metrics" else by_metrics
    # A step that could not be looked into is vouched for by a later one that agrees.
    last_step = max((c.step for c in checkpoints if c.step is not None), default=None)
    at_the_end = (c.outcome for c in checkpoints if c.step in (None, last_step))
    if "undecided" in at_the_end or any(checkpoint.last for checkpoint in unpaired):
        return "undecided"
    return "identical_bytes" if outcomes == {"identical_bytes"} else "identical_tensors"

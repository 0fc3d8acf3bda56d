"""How two runs' inputs differ, and which of the differences only say where they wrote."""

import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from guard.core.errors import GuardError
from guard.provenance.redaction import redact_text
from guard.provenance.sources import is_script
from guard.workflows.compare.fields import Fields
from guard.workflows.compare.findings import Difference
from guard.workflows.compare.subjects import Subject
from guard.workflows.recorded_code import Scratch, root_of

_REVISION = ("code.commit", "code.uncommitted")
_PLACEHOLDERS = ("{output_dir}", "{checkpoint}", "{run_id}")


class InputFindings(Struct):
    differences: list[Difference]
    notes: list[str]
    code_diff: str | None = None


def compare_inputs(a: Subject, b: Subject, fields: Fields, *, with_diff: bool) -> InputFindings:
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


def _is_own_place(subject: Subject, name: str) -> bool:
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


def _says_nothing(difference: Difference, a: Subject, b: Subject) -> bool:
    """The seed again, as a key of the config; or the same data under another name."""
    name = difference.field
    if name.startswith("config.") and "seed" in name.lower():
        return (difference.a, difference.b) == (a.inputs.get("seed"), b.inputs.get("seed"))
    return bool(a.run) and name.startswith("data.") and _data(a) == _data(b)


def _data(subject: Subject) -> list[object]:
    return [value for name, value in subject.inputs.items() if name.startswith("data.")]


def _compare_code(
    a: Subject, b: Subject, fields: Fields, with_diff: bool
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


def _changed_files(listing: list[str], fields: Fields) -> Iterator[Difference]:
    for facts, path in zip(listing[::2], listing[1::2], strict=True):
        _, _, old, new, status = facts.split()
        # A file that only one side has and that is not code is, as a rule, an earlier run's output.
        counts = fields.counts(f"code.{path}", status not in "AD" or is_script(path))
        a, b = (blob if blob.strip("0") else None for blob in (old, new))
        yield Difference(field=f"code.{path}", a=a, b=b, counts=counts)

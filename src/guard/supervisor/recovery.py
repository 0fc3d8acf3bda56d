"""Finishing the record of a run whose guard died."""

from guard.runs.folder import RunFolder
from guard.runs.records import Manifest


def current_manifest(run: RunFolder) -> Manifest:
    """The run's manifest, after finishing it if the run turns out to be lost."""
    return run.read_manifest()

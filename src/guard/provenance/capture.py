"""Records a run's provenance while the run is in progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.provenance import code, configs, datasets, environment, fingerprints, pins
from guard.provenance.interpreter import python_of
from guard.provenance.redaction import redact_command
from guard.provenance.startup import CaptureRequest
from guard.runs.messages import Message, WarningMessage
from guard.runs.records import Input
from guard.runs.run import RunFolder
from guard.sensors import hardware

ManifestFields = dict[str, Any]


def capture(
    run: RunFolder, request: CaptureRequest, notify: Callable[[Message], None]
) -> Iterator[ManifestFields]:
    """Write the run's inputs/ folder, and yield manifest fields to replace, quickest step first.

    A step that fails sends a warning to `notify`, and the others still run.
    """
    steps = _Steps(run, request, notify)
    for subject, step in (
        ("config", steps.config),
        ("code", steps.code),
        ("environment", steps.environment),
        ("hardware", steps.hardware),
        ("data", steps.data),
    ):
        with steps.warn_on_failure(subject):
            yield from step()


class _Steps:
    """The steps of `capture`, and the redactions and inputs that they accumulate."""

    def __init__(
        self, run: RunFolder, request: CaptureRequest, notify: Callable[[Message], None]
    ) -> None:
        self._run, self._request, self._notify = run, request, notify
        self._cwd = Path(request.cwd)
        self._redactor = request.redactor()
        _, from_command = redact_command(request.command)  # as in the manifest's `command`
        self._env, from_variables = environment.describe(self._redactor)
        self._redactions = from_command + from_variables
        self._inputs: list[Input] = []
        with self.warn_on_failure("inputs"):
            run.inputs_dir.mkdir(exist_ok=True)

    @contextmanager
    def warn_on_failure(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # one failed step must not prevent the others
            why = str(error) if isinstance(error, GuardError | OSError) else repr(error)
            self._warn(subject, f"could not record the run's {subject}: {why}")

    def config(self) -> Iterator[ManifestFields]:
        found = configs.record(self._run, self._request, self._redactor)
        self._inputs = found.inputs
        self._redactions = self._redactions + found.redactions
        for entry in found.inputs:
            if entry.problem:
                self._warn("config", f"the config {entry.path}: {entry.problem}")
        yield {
            "config": found.config,
            "seed": found.seed,
            "inputs": self._inputs + self._unhashed(self._request.inputs),
            "redactions": self._redactions,
        }

    def code(self) -> Iterator[ManifestFields]:
        fingerprints.note(self._run, self._redactor.known_values)
        if self._request.pin:
            found = pins.copy_record(Path(self._request.pin), self._run)
        else:
            found = code.record_if_in_git(self._run, self._request, self._redactor)
        if found:
            self._redactions = self._redactions + found.redactions
            yield {
                "git_sha": found.commit,
                "git_dirty": found.dirty,
                "git": found.git,
                "redactions": self._redactions,
            }

    def environment(self) -> Iterator[ManifestFields]:
        request = self._request
        with self.warn_on_failure("packages"):
            if python := request.python or python_of(request.command, self._cwd):
                self._redactions = self._redactions + environment.add_python(
                    self._env, self._run, python, self._cwd, request.started_ns, self._redactor
                )
        yield {"env": self._env, "redactions": self._redactions}

    def hardware(self) -> Iterator[ManifestFields]:
        found, driver_version = hardware.describe()
        yield {"hardware": found, "env": replace(self._env, driver_version=driver_version)}

    def data(self) -> Iterator[ManifestFields]:
        paths = self._request.inputs
        for done, path in enumerate(paths, 1):
            entry = datasets.record(
                path, self._run.runs_dir, self._request.started_ns, self._notify
            )
            if entry.problem:
                self._warn("data", f"could not hash the input {path}: {entry.problem}")
            self._inputs = [*self._inputs, entry]
            yield {"inputs": self._inputs + self._unhashed(paths[done:])}

    @staticmethod
    def _unhashed(paths: list[str]) -> list[Input]:
        """Placeholders, which stay in the manifest if the run ends before they are hashed."""
        return [Input(kind="data", path=path, problem="not hashed yet") for path in paths]

    def _warn(self, subject: str, message: str) -> None:
        self._notify(WarningMessage(f"provenance_{subject}", self._redactor.text(message)[0]))

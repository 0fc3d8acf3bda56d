"""Records the child's interpreter, packages and environment variables. No package is imported."""

import ast
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.provenance.programs import program_output
from guard.provenance.redaction import Redactor
from guard.runs.records import Environment, Redaction
from guard.runs.run import RunFolder

# Only variables that affect training are recorded: the others are more often private than useful.
_PREFIXES = (
    *("CUDA_", "CUBLAS_", "CUDNN_", "NVIDIA_", "NCCL_", "GLOO_", "HIP_", "HSA_", "ROCM_", "ROCR_"),
    *("TORCH", "PYTORCH_", "TRITON_", "TF_", "XLA_", "JAX_", "KERAS_", "PL_", "PYTHON"),
    *("OMP_", "MKL_", "OPENBLAS_", "HF_", "HUGGING", "TRANSFORMERS_", "TOKENIZERS_"),
    *("ACCELERATE_", "DEEPSPEED_", "WANDB_", "MLFLOW_", "HYDRA_", "MASTER_"),
)
_NAMES = {
    *("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV"),
    *("WORLD_SIZE", "RANK", "NODE_RANK", "SLURM_JOB_ID", "SEED"),
}
# Runs in the child's interpreter, which may be any Python 3. No project file can shadow `sys`.
_PROBE = "import sys; print('\\nguard', ascii((sys.version.split()[0], sys.path)))"
_TORCH_SETTING = re.compile(r"^(__version__|cuda|hip|rocm)\b[^=\n]*= *['\"]([^'\"]+)", re.MULTILINE)


def describe(redactor: Redactor) -> tuple[Environment, list[Redaction]]:
    """The platform and the environment variables, which need no call to the interpreter."""
    system = os.uname()
    env = Environment(platform=f"{system.sysname}-{system.release}-{system.machine}")
    redactions = []
    for name, value in sorted(os.environ.items()):
        if name in _NAMES or name.startswith(_PREFIXES):
            env.variables[name], keys = redactor.value(name, value)
            redactions += [Redaction(source="env", key=name) for _ in keys[:1]]
    return env, redactions


def add_python(
    env: Environment, run: RunFolder, python: str, cwd: Path, started_ns: int, redactor: Redactor
) -> list[Redaction]:
    """Add the interpreter's version and torch build to `env`, and write inputs/packages.txt."""
    env.python = python
    env.python_version, folders = _probe(python, cwd)
    packages: dict[str, str] = {}
    for metadata in _metadata_folders(folders):
        name, version = _name_and_version(metadata)
        if name and version and (key := re.sub(r"[-_.]+", "-", name).lower()) not in packages:
            packages[key] = f"{name}=={version}{_origin(metadata)}\n"
            env.changed |= metadata.stat().st_ctime_ns > started_ns
            if key == "torch":
                env.torch_version = version
    torch = _torch_build(folders)
    env.torch_version = torch.get("__version__", env.torch_version)
    env.cuda_version, env.rocm_version = torch.get("cuda"), torch.get("rocm") or torch.get("hip")

    listing, keys = redactor.text("".join(line for _, line in sorted(packages.items())), code=True)
    data = listing.encode(errors="replace")
    file = run.inputs_dir / "packages.txt"
    write_atomic(file, data)
    env.packages, env.packages_sha256 = run.recorded(file), hashlib.sha256(data).hexdigest()
    return [Redaction(source="git_url", key=key, path=env.packages) for key in keys]


def _probe(python: str, cwd: Path) -> tuple[str, list[Path]]:
    """The interpreter's version and its `sys.path`."""
    printed = program_output([python, "-B", "-c", _PROBE], cwd).decode(errors="replace")
    answer = re.search(r"^guard (\(.*\))$", printed, re.MULTILINE)
    if not answer:
        raise GuardError(f"{python} does not answer as Python does")
    version, search_path = ast.literal_eval(answer[1])
    return version, [cwd / folder for folder in search_path if folder]


def _metadata_folders(folders: list[Path]) -> Iterator[Path]:
    """Package metadata in `sys.path` order, so the first of a name is the one imported."""
    for folder in folders:
        yield from sorted(folder.glob("*.dist-info")) + sorted(folder.glob("*.egg-info"))


def _name_and_version(metadata: Path) -> tuple[str | None, str | None]:
    # importlib.metadata is not used: it parses each whole file, README included, as an e-mail.
    text = _text(metadata / "METADATA") or _text(metadata / "PKG-INFO") or _text(metadata)
    name, version = (re.search(rf"^{key}: *(\S+)", text, re.M) for key in ("Name", "Version"))
    return name[1] if name else None, version[1] if version else None


def _origin(metadata: Path) -> str:
    """A comment for packages.txt with the package's URL, unless it came from an index."""
    try:
        origin = json.loads(_text(metadata / "direct_url.json"))
        if vcs := origin.get("vcs_info"):
            return f"  # {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
        if origin.get("dir_info", {}).get("editable"):
            return f"  # editable: {origin['url']}"
        return f"  # {origin['url']}"
    except (ValueError, LookupError):
        return ""


def _torch_build(folders: list[Path]) -> dict[str, str]:
    """The versions in torch/version.py: of torch itself, and of CUDA or ROCm."""
    texts = (_text(folder / "torch/version.py") for folder in folders)
    return dict(_TORCH_SETTING.findall(next(filter(None, texts), "")))


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", errors="replace")
    except OSError:
        return ""

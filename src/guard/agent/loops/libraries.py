"""What a snapshot does with the objects of particular libraries. Most need no entry here."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from itertools import repeat
from types import ModuleType
from typing import Any

from .. import project

# Each table has packages, modules or classes.

# They take the script's output. One that the set-up does not make again gets a stand-in.
OUTPUT = (
    *("logging", "loguru", "rich", "_csv.writer", "matplotlib", "mpl_toolkits", "visdom"),
    *("tensorboard", "tensorboardX", "torch.utils.tensorboard", "accelerate.tracking"),
    *("wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "guard", "_guard_agent"),
    *("torch.profiler", "torch.autograd.profiler", "subprocess", "tempfile"),
)
# They hold nothing that training changes, so the one that the set-up makes again will do.
UNCHANGING = (
    *("typing", "typing_extensions", "types.GenericAlias", "types.UnionType", "abc", "_abc"),
    *("builtins.code", "builtins.frame", "builtins.traceback"),
    *("builtins.property", "builtins.staticmethod", "builtins.classmethod", "re.Match"),
    *("_thread.lock", "_thread.RLock", "threading.Condition", "contextlib"),
    *("argparse.ArgumentParser", "argparse._ActionsContainer", "_hashlib", "ctypes.CDLL"),
    *("torch._dynamo", "torch._inductor", "torch._ops", "torch.finfo", "torch.iinfo"),
    *("torch._C._distributed_c10d", "torch.distributed.distributed_c10d", "torch.cuda.streams"),
    *("torch.distributed.device_mesh", "torch.jit.ScriptFunction", "numpy.finfo", "triton"),
    *("tokenizers", "tiktoken", "sentencepiece", "os.DirEntry", "posix.DirEntry"),
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase",
)
# The same holds for these, while an attribute has this value.
_IDLE = {
    "evaluate.module.EvaluationModule": ("writer", None),
    "multiprocessing.pool.Pool": ("_state", "TERMINATE"),
    "concurrent.futures.thread.ThreadPoolExecutor": ("_shutdown", True),
    "concurrent.futures.process.ProcessPoolExecutor": ("_shutdown_thread", True),
}
# Open databases and archives, which a dataset often opens only on first use.
HANDLES = (
    *("h5py", "lmdb", "builtins.Environment", "builtins.Transaction"),
    *("numpy.lib.npyio.NpzFile", "zipfile.ZipFile"),
)
# Data in Arrow's format.
TABLES = ("datasets.table", "pyarrow.lib.Table")
# Their state is in another thread or process.
OUT_OF_REACH = (
    *("threading.Thread", "queue", "multiprocessing.process", "multiprocessing.queues"),
    *("multiprocessing.pool", "concurrent.futures", "torch.jit._script"),
)
# They are values, which their own way of pickling makes again.
VALUES = ("enum", "pathlib", "fractions", "uuid", "pandas", "PIL.Image", "datasets.table")
# Their finalizers only close what they hold, so that they are state like any other.
HARMLESS_FINALIZERS = ("gym", "gymnasium", "datasets")
# They spread the weights over ranks.
SHARDED = {
    "torch.distributed.fsdp": "FSDP",
    "torch.distributed.tensor": "DTensor",
    "deepspeed": "DeepSpeed",
}

DDP = "torch.nn.parallel.distributed.DistributedDataParallel"
COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
PROGRESS_BAR = "tqdm.std.tqdm"
# Of these, only some attributes are state. The others belong to the process.
ATTRIBUTES = {
    DDP: ("_modules", "training", "require_forward_param_sync", "require_backward_grad_sync"),
    COMPILED: ("_modules",),
    PROGRESS_BAR: ("iterable", "n", "total", "desc", "disable", "leave", "unit"),
}


def name_of(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_in(table: tuple[str, ...], name: str) -> bool:
    return any(name == entry or name.startswith(f"{entry}.") for entry in table)


@cache
def entry_for(kind: type, table: tuple[str, ...]) -> str | None:
    """The name of the class, or of its nearest base, that the table has."""
    bases = (base for base in kind.__mro__ if not is_projects(base))
    names = (name for name in map(name_of, bases) if name not in ("abc.ABC", "typing.Generic"))
    mixins = ("typing.", "contextlib.Abstract", "contextlib.ContextDecorator")
    own = (name for name in names if name == name_of(kind) or not name.startswith(mixins))
    return next((name for name in own if is_in(table, name)), None)


def has_no_state(value: Any) -> bool:
    """Whether the one that the set-up makes again will do in its place."""
    kind: type = type(value)
    if entry := entry_for(kind, tuple(_IDLE)):
        return bool(vars(value).get(_IDLE[entry][0]) == _IDLE[entry][1])
    return entry_for(kind, OUTPUT + UNCHANGING) is not None


def ddp_reasons() -> list[str]:
    """Why a resume under DDP is not exact, if it is on over two ranks."""
    why = "DDP adds its first gradients in another order, which rounds differently"
    return [why] if project.rank_and_world_size()[1] > 2 else []


def is_projects(kind: Any) -> bool:
    """Whether the user's own code defines this class or function."""
    return project.is_project_module(sys.modules.get(kind.__module__))


def global_owners() -> dict[int, str]:
    """By id, the module of each global of a library. Those are not the script's state."""
    found: dict[int, str] = {}
    for name, module in reversed(list(sys.modules.items())):  # so that the first imported wins
        if issubclass(type(module), ModuleType) and not project.is_project_module(module):
            variables = object.__getattribute__(module, "__dict__")
            if not name.startswith(("__main__", "__mp_main__", "_guard_agent")):
                found.update(zip(map(id, list(variables.values())), repeat(name)))
    return found


def global_name(value: Any, owners: dict[int, str]) -> tuple[str, str] | None:
    """Its module and its name there, if it is among `global_owners`."""
    if (module := owners.get(id(value))) is None:
        return None
    variables = object.__getattribute__(sys.modules[module], "__dict__")
    return next(((module, key) for key, one in list(variables.items()) if one is value), None)


def look_up(module: str, name: str, *, imports: bool = True) -> Any:
    """What a dotted name in a module stands for, or None."""
    try:
        found = import_module(module) if imports else sys.modules[module]
        for word in name.split("."):
            found = getattr(found, word)
    except Exception:
        return None
    return found

"""The agent: guard's code inside each Python process of a run.

It reports what the trainer does, saves a snapshot when guard asks for one, and resumes from one.
It runs on Python 3.9 or newer, where guard may not be installed. So it imports only the standard
library, and its own modules by relative name. protocol.py says how it talks with guard.

To support a framework, write a module like frameworks/huggingface.py and add it to `_WATCHED`
and `_on_import`.
"""

from __future__ import annotations

# Every Python of a run pays for this file's imports, so even `typing` waits until it is needed.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_WATCHED = (
    *("random", "numpy.random", "argparse", "hydra.core.utils"),
    *("torch", "orbax.checkpoint", "safetensors", "h5py"),
    *("transformers.trainer", "lightning.pytorch", "pytorch_lightning"),
    *("keras", "ultralytics.engine.trainer"),
)


def start() -> None:
    """Attach to each library as it is imported, and get ready to resume if guard says to."""
    import os

    from . import faults, imports, protocol, stacks

    with faults.contained():
        stacks.register()
        if os.path.exists(protocol.path(protocol.PLAN)):
            _prepare_resume()
        imports.watch(_WATCHED, faults.guarded(_on_import))


def _prepare_resume() -> None:
    from . import resume

    resume.prepare()
    if parts := [part for part in resume.parts if part["framework"] is None]:
        from .loops import loading

        loading.rewrite_on_import(parts)


def _on_import(name: str, module: ModuleType) -> None:
    if name in ("random", "numpy.random"):
        from . import seeds

        seeds.attach(name, module)
    elif name in ("argparse", "hydra.core.utils"):
        from . import settings

        settings.attach(name, module)
    elif name == "torch":
        from . import pytorch

        pytorch.attach(module)
    elif name == "safetensors":
        from . import kept_files

        kept_files.attach_safetensors(module)
    elif name == "h5py":
        from . import kept_files

        kept_files.attach_h5py(module)
    elif name == "orbax.checkpoint":
        from . import orbax

        orbax.attach(module)
    elif name == "transformers.trainer":
        from .frameworks import huggingface

        huggingface.attach(module)
    elif name in ("lightning.pytorch", "pytorch_lightning"):
        from .frameworks import lightning

        lightning.attach(module)
    elif name == "keras":
        from .frameworks import keras

        keras.attach(module)
    elif name == "ultralytics.engine.trainer":
        from .frameworks import ultralytics

        ultralytics.attach(module)

"""How to tell a known trainer its checkpoint and its output folder.

A recipe goes by the script's text, not by the files that it saves: a Hugging Face script accepts
--resume_from_checkpoint whether or not it passes it on, and if not, starts again from step 0.

What is known of how each trainer saves. Globs are matched against a save's file names.
"""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from guard.command.parse import parse_command
from guard.command.script import script_text

_OUTPUT_DIR = ("--output_dir", "{output_dir}")
_LIGHTNING = r"\b(import|from) (pytorch_)?lightning\b"
_VERSIONED = "*/lightning_logs/version_*/checkpoints/*"  # otherwise a callback or logger chose


_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")
ORBAX_SIGN = "_CHECKPOINT_METADATA"  # Orbax names a checkpoint's folder by its step alone


class Recipe(Struct, frozen=True, kw_only=True):
    name: str
    program: str | None = None  # the command's name
    signs: tuple[str, ...] = ()  # or patterns, all of which are in the script
    resume_args: tuple[str, ...]
    output_args: tuple[str, ...] = ()
    output_sign: str = ""  # the script takes `output_args` only if it has this pattern too
    output_moves: str = "*"  # and they move only checkpoints whose paths fit this glob
    reads_output: bool = False  # it looks for its checkpoint in its output folder
    remembers_output: bool = False  # it goes on writing to the folder that its checkpoint names


RECIPES = (
    Recipe(
        name="Hugging Face Trainer",
        signs=(r"\b(HfArgumentParser|TrlParser)\(", r"\.resume_from_checkpoint\b"),
        resume_args=("--resume_from_checkpoint", "{checkpoint}"),
        output_args=_OUTPUT_DIR,
    ),
    Recipe(
        name="Hugging Face scripts",
        signs=(r"[\"']--resume_from_checkpoint[\"']", r"\.resume_from_checkpoint\b"),
        resume_args=("--resume_from_checkpoint", "{checkpoint}"),
        output_args=_OUTPUT_DIR,
        output_sign=r"[\"']--output_dir[\"']",
        reads_output=True,  # diffusers' examples keep only the last part of the path
    ),
    Recipe(
        name="LightningCLI",
        signs=(r"LightningCLI[()]", r"(?s)\A(?!.*\brun *= *False)"),  # that has no `fit`
        resume_args=("--ckpt_path", "{checkpoint}"),
        output_args=("--trainer.default_root_dir", "{output_dir}"),
        output_moves=_VERSIONED,
    ),
    *(
        Recipe(
            name="Lightning",
            signs=(_LIGHTNING, rf"[\"']{flag}[\"']", r"\bckpt_path *= *\w+\.ckpt_path\b"),
            resume_args=(flag, "{checkpoint}"),
            output_args=(root, "{output_dir}"),
            output_sign=rf"[\"']{root}[\"']",
            output_moves=_VERSIONED,
        )
        for flag, root in (
            ("--ckpt_path", "--default_root_dir"),
            ("--ckpt-path", "--default-root-dir"),
        )
    ),
    Recipe(
        name="nanoGPT",
        signs=(r"configurator\.py", r"init_from *== *[\"']resume[\"']"),
        resume_args=("--init_from=resume",),
        output_args=("--out_dir={output_dir}",),
        reads_output=True,
    ),
    Recipe(
        name="Ultralytics",
        program="yolo",
        resume_args=("resume=True", "model={checkpoint}"),
        remembers_output=True,
    ),
)


def recipe_for(command: list[str], cwd: Path) -> Recipe | None:
    program = os.path.basename(parse_command(command).script)
    text = script_text(command, cwd)
    for recipe in RECIPES:
        if recipe.program == program or (
            recipe.signs and all(re.search(sign, text) for sign in recipe.signs)
        ):
            return recipe
    return None


class SaveLayout(Struct, frozen=True, kw_only=True):
    name: str
    signs: tuple[str, ...] = ()  # any of these shows that a folder is this trainer's
    folder: str = "*"  # provided that the folder has such a name
    members: tuple[str, ...] = ()  # with a sign, one checkpoint in a folder of any name
    first: tuple[str, ...] = ()  # written before `last`
    last: str | None = None  # the save is unfinished without it
    unfinished: str | None = None  # and while this exists
    step_file: str | None = None  # JSON with a `global_step`
    resume_points: tuple[str, ...] = ()  # paths to carry on from, whose optimizer guard cannot see


HUGGING_FACE = SaveLayout(
    name="Hugging Face Trainer",
    signs=("training_args.bin", "trainer_state.json", "checkpoint-is-incomplete.txt"),
    folder="checkpoint-[0-9]*",
    first=(*_WEIGHTS, "optimizer.pt"),
    last="trainer_state.json",
    unfinished="checkpoint-is-incomplete.txt",
    step_file="trainer_state.json",
)
ACCELERATE = SaveLayout(
    name="accelerate",
    signs=("optimizer.bin", "random_states_0.pkl"),
    members=(
        *_WEIGHTS,
        *("optimizer*.bin", "scheduler*.bin", "sampler*.bin", "dl_state_dict*.bin", "scaler.pt"),
        *("random_states_*.pkl", "custom_checkpoint_*.pkl"),
    ),
    first=(*_WEIGHTS, "optimizer.bin"),
    last="random_states_*.pkl",
)
TORCH_DISTRIBUTED = SaveLayout(
    name="torch.distributed.checkpoint",
    signs=("*.distcp",),
    members=("*.distcp", ".metadata"),
    first=("*.distcp",),
    last=".metadata",
)

SAVE_LAYOUTS = (
    HUGGING_FACE,
    ACCELERATE,
    TORCH_DISTRIBUTED,
    SaveLayout(name="Orbax", signs=(ORBAX_SIGN,)),
    SaveLayout(name="Ultralytics", resume_points=("weights/last.pt",)),
    SaveLayout(name="Keras", resume_points=("*.keras",)),
)


def matching_names(names: Iterable[str], globs: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def save_layout_of(folder_name: str, names: Iterable[str]) -> SaveLayout | None:
    """The trainer that saves a folder with these files."""
    known = (
        t
        for t in SAVE_LAYOUTS
        if fnmatchcase(folder_name, t.folder) and matching_names(names, t.signs)
    )
    return next(known, None)

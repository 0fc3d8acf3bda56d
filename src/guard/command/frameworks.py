"""What guard knows about each training framework. Add a new framework here.

A `Recipe` in RECIPES lets guard resume and branch the framework's scripts. It is chosen by the
script's text, not by the files that it saves: a Hugging Face script accepts
--resume_from_checkpoint whether or not it passes it on, and if not, starts again from step 0.

A `SaveLayout` in SAVE_LAYOUTS tells guard which files make one checkpoint, and when a save is
complete. A framework that saves single files needs none.
"""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from guard.command.parse import parse_command, script_text

_OUTPUT_DIR = ("--output_dir", "{output_dir}")
_LIGHTNING = r"\b(import (\w+, *)*|from )(pytorch_)?lightning\b"
# Lightning saves anywhere else only if a callback or a logger chose the folder.
_LIGHTNING_DEFAULT_PATH = "*/lightning_logs/version_*/checkpoints/*"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")


class Recipe(Struct, frozen=True, kw_only=True):
    """How to recognise a framework's scripts, and pass them a checkpoint and an output folder."""

    name: str
    program: str | None = None  # recognised by the command's name,
    script_patterns: tuple[str, ...] = ()  # or by regular expressions that all match the script
    resume_args: tuple[str, ...]
    output_args: tuple[str, ...] = ()
    output_args_pattern: str = ""  # the script takes `output_args` only if it matches this too
    redirectable_glob: str = "*"  # `output_args` move only checkpoints whose paths match this
    reads_output: bool = False  # the script looks for its checkpoint in its output folder
    remembers_output: bool = False  # it keeps writing to the folder recorded in its checkpoint


RECIPES = (
    Recipe(
        name="Hugging Face Trainer",
        script_patterns=(r"\b(HfArgumentParser|TrlParser)\(", r"\.resume_from_checkpoint\b"),
        resume_args=("--resume_from_checkpoint", "{checkpoint}"),
        output_args=_OUTPUT_DIR,
    ),
    Recipe(
        name="Hugging Face scripts",
        script_patterns=(r"[\"']--resume_from_checkpoint[\"']", r"\.resume_from_checkpoint\b"),
        resume_args=("--resume_from_checkpoint", "{checkpoint}"),
        output_args=_OUTPUT_DIR,
        output_args_pattern=r"[\"']--output_dir[\"']",
        reads_output=True,  # diffusers' examples keep only the last part of the path
    ),
    Recipe(
        name="LightningCLI",
        # With run=False, it has no `fit` subcommand.
        script_patterns=(
            r"LightningCLI[()]",
            r"(?s)\A(?!.*\brun *= *False)",
        ),
        resume_args=("--ckpt_path", "{checkpoint}"),
        output_args=("--trainer.default_root_dir", "{output_dir}"),
        redirectable_glob=_LIGHTNING_DEFAULT_PATH,
    ),
    *(
        Recipe(
            name="Lightning",
            script_patterns=(_LIGHTNING, rf"[\"']{flag}[\"']", r"\bckpt_path *= *\w+\.ckpt_path\b"),
            resume_args=(flag, "{checkpoint}"),
            output_args=(root, "{output_dir}"),
            output_args_pattern=rf"[\"']{root}[\"']",
            redirectable_glob=_LIGHTNING_DEFAULT_PATH,
        )
        for flag, root in (
            ("--ckpt_path", "--default_root_dir"),
            ("--ckpt-path", "--default-root-dir"),
        )
    ),
    Recipe(
        name="nanoGPT",
        script_patterns=(r"configurator\.py", r"init_from *== *[\"']resume[\"']"),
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
    """The first recipe that recognises the command's script."""
    program = os.path.basename(parse_command(command).script)
    text = script_text(command, cwd)
    for recipe in RECIPES:
        patterns = recipe.script_patterns
        if recipe.program == program or (patterns and all(re.search(p, text) for p in patterns)):
            return recipe
    return None


def redirecting_recipe(command: list[str], cwd: Path) -> Recipe | None:
    """The script's recipe, if the script takes that recipe's `output_args`."""
    recipe = recipe_for(command, cwd)
    is_taken = recipe and re.search(recipe.output_args_pattern, script_text(command, cwd))
    return recipe if is_taken else None


class SaveLayout(Struct, frozen=True, kw_only=True):
    """The files that make up one of a framework's checkpoints. All patterns are globs."""

    name: str
    markers: tuple[str, ...] = ()  # a folder with any of these files is this framework's,
    folder: str = "*"  # provided that the folder's name matches this
    members: tuple[str, ...] = ()  # beside a marker, these are one checkpoint, in any folder
    first: tuple[str, ...] = ()  # files that are written before `last`
    last: str | None = None  # the save is unfinished until this file is written
    unfinished: str | None = None  # the save is unfinished while this file exists
    step_file: str | None = None  # a JSON file with a `global_step`
    other_counters: tuple[str, ...] = ()  # files whose "step" is not the training step
    counted_folders: tuple[str, ...] = ()  # paths whose number counts saves, not steps
    resume_points: tuple[str, ...] = ()  # paths that hold an optimizer that guard cannot detect


HUGGING_FACE = SaveLayout(
    name="Hugging Face Trainer",
    markers=("training_args.bin", "trainer_state.json", "checkpoint-is-incomplete.txt"),
    folder="checkpoint-[0-9]*",
    first=(*_WEIGHTS, "optimizer.pt"),
    last="trainer_state.json",
    unfinished="checkpoint-is-incomplete.txt",
    step_file="trainer_state.json",
)
ACCELERATE = SaveLayout(
    name="accelerate",
    markers=("optimizer.bin", "random_states_0.pkl"),
    members=(
        *_WEIGHTS,
        *("optimizer*.bin", "scheduler*.bin", "sampler*.bin", "dl_state_dict*.bin", "scaler.pt"),
        *("random_states_*.pkl", "custom_checkpoint_*.pkl"),
    ),
    first=(*_WEIGHTS, "optimizer.bin"),
    last="random_states_*.pkl",
    other_counters=("random_states_*.pkl",),  # the batches since the last optimizer step
    counted_folders=("checkpoints/checkpoint_[0-9]*",),
)
TORCH_DISTRIBUTED = SaveLayout(
    name="torch.distributed.checkpoint",
    markers=("*.distcp",),
    members=("*.distcp", ".metadata", "__*.metadata"),
    first=("*.distcp",),
    last="*.metadata",
)

SAVE_LAYOUTS = (
    HUGGING_FACE,
    ACCELERATE,
    TORCH_DISTRIBUTED,
    SaveLayout(name="Ultralytics", resume_points=("weights/last.pt",)),
    SaveLayout(name="Keras", resume_points=("*.keras",)),
)


def matching_names(names: Iterable[str], globs: Iterable[str]) -> list[str]:
    """The names that match any of the globs."""
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def save_layout_of(folder_name: str, names: Iterable[str]) -> SaveLayout | None:
    """The layout of the framework that saves a folder with this name and these files."""
    known = (
        layout
        for layout in SAVE_LAYOUTS
        if fnmatchcase(folder_name, layout.folder) and matching_names(names, layout.markers)
    )
    return next(known, None)


def uses_hydra(script_text: str) -> bool:
    return re.search(r"^@hydra\.main\b", script_text, re.MULTILINE) is not None

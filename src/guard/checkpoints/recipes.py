"""How to tell a known trainer its checkpoint and its output folder.

A recipe goes by the script's text, not by the files that it saves: a Hugging Face script accepts
--resume_from_checkpoint whether or not it passes it on, and if not, starts again from step 0.
"""

import re

from msgspec import Struct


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


_OUTPUT_DIR = ("--output_dir", "{output_dir}")
_LIGHTNING = r"\b(import|from) (pytorch_)?lightning\b"
_VERSIONED = "*/lightning_logs/version_*/checkpoints/*"  # otherwise a callback or logger chose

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


def recipe_for(program: str, script_text: str) -> Recipe | None:
    for recipe in RECIPES:
        if recipe.program == program or (
            recipe.signs and all(re.search(sign, script_text) for sign in recipe.signs)
        ):
            return recipe
    return None

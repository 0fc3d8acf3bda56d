"""What is known of how each trainer saves. Globs are matched against a save's file names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from msgspec import Struct


class Trainer(Struct, frozen=True, kw_only=True):
    name: str
    signs: tuple[str, ...] = ()  # any of these shows that a folder is this trainer's
    folder: str = "*"  # provided that the folder has such a name
    members: tuple[str, ...] = ()  # with a sign, one checkpoint in a folder of any name
    first: tuple[str, ...] = ()  # written before `last`
    last: str | None = None  # the save is unfinished without it
    unfinished: str | None = None  # and while this exists
    step_file: str | None = None  # JSON with a `global_step`
    resume_points: tuple[str, ...] = ()  # paths to carry on from, whose optimizer guard cannot see


_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")

HUGGING_FACE = Trainer(
    name="Hugging Face Trainer",
    signs=("training_args.bin", "trainer_state.json", "checkpoint-is-incomplete.txt"),
    folder="checkpoint-[0-9]*",
    first=(*_WEIGHTS, "optimizer.pt"),
    last="trainer_state.json",
    unfinished="checkpoint-is-incomplete.txt",
    step_file="trainer_state.json",
)
ACCELERATE = Trainer(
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
TORCH_DISTRIBUTED = Trainer(
    name="torch.distributed.checkpoint",
    signs=("*.distcp",),
    members=("*.distcp", ".metadata"),
    first=("*.distcp",),
    last=".metadata",
)
ORBAX_SIGN = "_CHECKPOINT_METADATA"  # Orbax names a checkpoint's folder by its step alone

TRAINERS = (
    HUGGING_FACE,
    ACCELERATE,
    TORCH_DISTRIBUTED,
    Trainer(name="Orbax", signs=(ORBAX_SIGN,)),
    Trainer(name="Ultralytics", resume_points=("weights/last.pt",)),
    Trainer(name="Keras", resume_points=("*.keras",)),
)


def fitting(names: Iterable[str], globs: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def trainer_of(folder_name: str, names: Iterable[str]) -> Trainer | None:
    """The trainer that saves a folder with these files."""
    known = (t for t in TRAINERS if fnmatchcase(folder_name, t.folder) and fitting(names, t.signs))
    return next(known, None)

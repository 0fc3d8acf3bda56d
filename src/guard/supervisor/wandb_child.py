"""The variables that bring a script's own `wandb.init` to the W&B run that guard logs to."""

from collections.abc import Mapping
from typing import Literal


def wandb_mode(environment: Mapping[str, str]) -> Literal["online", "offline", "disabled"]:
    mode = environment.get("WANDB_MODE", "").strip().lower()
    if mode in ("offline", "dryrun"):
        return "offline"
    return "disabled" if mode == "disabled" else "online"


def wandb_variables(
    target: str | None, run_id: str, name: str, environment: Mapping[str, str]
) -> dict[str, str]:
    """No WANDB_RESUME: with the last attempt's config loaded, setting a new value would raise."""
    has_own_run = environment.get("WANDB_RUN_ID") or environment.get("WANDB_SWEEP_ID")
    if not target or has_own_run or wandb_mode(environment) != "online":
        return {}
    entity, project = target.split("/")
    return {
        "WANDB_ENTITY": entity,
        "WANDB_PROJECT": project,
        "WANDB_RUN_ID": run_id,
        "WANDB_NAME": environment.get("WANDB_NAME") or name,
        "WANDB_LAUNCH": "true",  # so that the first three win over init's arguments
        "WANDB_MODE": "shared",  # or the two writers would overwrite each other's rows
        "WANDB_X_UPDATE_FINISH_STATE": "false",  # guard knows when and how the run ends
    }

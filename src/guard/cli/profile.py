"""guard profile: this machine, and the settings that are safe on it."""

import os
from pathlib import Path

import click

from guard.cli.common import json_option, print_json, say
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError, StartError, UsageError
from guard.core.paths import real_path, upward
from guard.core.text import plural
from guard.core.units import GIB, MIB, format_size
from guard.machine.profile import HardwareProfile, Protection, take_profile
from guard.policy.suggestions import Suggested
from guard.provenance.interpreter import choose_python
from guard.runs.lookup import default_runs_dir
from guard.runs.settings import Settings
from guard.sensors.hardware import CardProfile
from guard.views.text import emit, field, phrases, section, styled
from guard.views.wording import amount, place, size

_TITLES = {
    "process_tree": "Whole tree",
    "ram": "RAM limits",
    "kernel_backstop": "Kernel backstop",
    "gpu_temp": "GPU temperature",
    "vram": "VRAM limit",
    "parking": "Parking",
    "disk": "Disk space",
    "file_events": "File events",
    "logout": "After logout",
}
_ANSWERS = {True: ("yes", "green"), False: ("no", "yellow"), None: ("maybe", "yellow")}


@click.command()
@click.option("--write", is_flag=True, help="Save the settings as the project's guard.toml.")
@click.option("--force", is_flag=True, help="Let --write replace a guard.toml.")
@click.option("--python", metavar="PATH", help="Whose torch to show.  [default: as for guard exec]")
@json_option
def profile(write: bool, force: bool, python: str | None, as_json: bool) -> None:
    """Show this machine, and the settings that are safe on it.

    \b
    Example:
      guard profile --write
    """
    if force and not write:
        raise UsageError("--force means nothing without --write")
    cwd = Path.cwd()
    files = [folder / "guard.toml" for folder in upward(cwd)]
    file = next(filter(os.path.lexists, files), files[0])
    if write and not force and os.path.lexists(file):
        raise GuardError(f"{place(file)} exists; to replace it, add --force")
    found = _take(python, cwd, replacing=force)
    if as_json:
        print_json(found)
    else:
        emit(_lines(found))
    if write:
        write_atomic(real_path(file), _toml(found).encode())
        say(f"wrote {place(file)}.")


def _take(python: str | None, cwd: Path, *, replacing: bool) -> HardwareProfile:
    try:
        settings = Settings({} if python is None else {"python": python}, cwd)
        python, runs_dir = settings.python, settings.runs_dir
    except UsageError:
        if not replacing:
            raise
        runs_dir = default_runs_dir(cwd)
    try:
        python = choose_python(python, cwd)
    except StartError as error:
        if python is not None:
            raise UsageError(str(error)) from None
    return take_profile(python, cwd, runs_dir)


def _lines(found: HardwareProfile) -> list[str]:
    cores = plural(found.usable_cpu_count, "core")
    cores += f" of {found.cpu_count}" * (found.cpu_count != found.usable_cpu_count)
    memory = phrases(
        size("{}", found.ram_total_bytes),
        size("{} available", found.ram_available_bytes),
        size("swap {}", found.swap_total_bytes or None),
        size("/dev/shm {}", found.shm_total_bytes),
    )
    lines = [styled("This machine", "bold"), *field("CPU", phrases(found.cpu, cores))]
    lines += field("RAM", memory)
    lines += [line for card in found.gpus for line in _card(card)] or field("GPU", "none")
    lines += _software(found)
    lines += [line for warning in found.warnings for line in field("Warning", warning, "yellow")]
    advice = (*_limit_advice(found.suggested), *_script_advice(found.suggested))
    lines += section("Safe settings", [line for row in advice for line in field(*row)])
    return lines + section("Protections", [x for p in found.protections for x in _protection(p)])


def _card(card: CardProfile) -> list[str]:
    facts = phrases(
        card.name,
        size("{}", card.vram_total_bytes),
        size("{} in use", card.vram_used_bytes),
        card.driver_version and f"driver {card.driver_version}",
        card.compute_capability and "compute capability {}.{}".format(*card.compute_capability),
        None if card.visible else "hidden from runs",
    )
    heat = phrases(
        amount("{} °C now", card.temperature_c),
        amount("rated for {} °C", card.max_operating_temperature_c),
        amount("slows down at {} °C", card.slowdown_temperature_c),
        amount("shuts down at {} °C", card.shutdown_temperature_c),
    )
    return field(f"GPU {card.index}", facts) + field("", heat)


def _software(found: HardwareProfile) -> list[str]:
    if found.python is None or found.python_version is None:
        return []
    torch = phrases(
        found.torch_version or "not installed",
        found.cuda_version and f"CUDA {found.cuda_version}",
        found.rocm_version and f"ROCm {found.rocm_version}",
    )
    python = phrases(found.python_version, place(Path(found.python)))
    return field("Python", python) + field("torch", torch)


def _protection(protection: Protection) -> list[str]:
    answer, style = _ANSWERS[protection.works]
    lines = field(f"{answer:7}{_TITLES[protection.name]:16}", protection.detail)
    label = f"{answer:7}{_TITLES[protection.name]:16} "
    coloured = styled(label[:7], style) + label[7:]
    return [lines[0].replace(styled(label, "dim"), coloured), *lines[1:]]


def _limit_advice(safe: Suggested) -> list[tuple[str, str]]:
    rows = [("RAM", f"at most {format_size(safe.max_ram_bytes)}")]
    if safe.max_vram_bytes:
        share = f"{safe.max_vram_fraction:.0%} of a card"
        rows.append(("VRAM", f"at most {share}, {format_size(safe.max_vram_bytes)}"))
    if safe.gpu_pause_temp_c:
        pause = f"pause at {safe.gpu_pause_temp_c:g} °C, resume at {safe.gpu_resume_temp_c:g} °C"
        rows.append(("Heat", f"{pause}, stop at {safe.gpu_abort_temp_c:g} °C"))
    return rows


def _script_advice(safe: Suggested) -> list[tuple[str, str]]:
    workers = plural(safe.loader_workers, "loader worker")
    workers += " for each GPU" * bool(safe.gpu_pause_temp_c)
    steps = plural(safe.gradient_accumulation_steps, "step")
    largest = safe.batch_candidates[-1]
    return [
        ("CPU", f"{plural(safe.cpu_threads, 'thread')}, {workers}"),
        ("Precision", f"mixed, with {safe.mixed_precision}" if safe.mixed_precision else "fp32"),
        ("Batches", f"try {','.join(map(str, safe.batch_candidates))} with guard calibrate"),
        ("Accumulate", f"{steps} of {largest} for an effective batch of {safe.effective_batch}"),
    ]


def _toml(found: HardwareProfile) -> str:
    """A limit that cannot be enforced here is left out, or every run would warn of it."""
    safe = found.suggested
    works = {protection.name: protection.works is not False for protection in found.protections}
    unit, letter = (MIB, "M") if safe.max_ram_bytes % GIB else (GIB, "G")
    lines = [
        "# Written by guard profile. Each key is an option of guard exec, and a flag wins over it.",
        "",
        f"# Stop a run that holds this much of the {format_size(found.ram_total_bytes)} of RAM.",
        f'max-ram = "{safe.max_ram_bytes // unit}{letter}"',
    ]
    if works["vram"] and safe.max_vram_fraction:
        lines += [
            "",
            "# Stop a run that holds this much of any one card. That includes its allocator's",
            '# cache: write "none" for a script that fills the card on purpose.',
            f'max-vram = "{safe.max_vram_fraction:.0%}"',
        ]
    if works["gpu_temp"]:
        lines += [
            "",
            f"# Pause a run at this heat, until its card is at {safe.gpu_resume_temp_c:g} °C.",
            f"gpu-pause-temp = {safe.gpu_pause_temp_c:g}",
            "# Stop it at this heat.",
            f"gpu-abort-temp = {safe.gpu_abort_temp_c:g}",
        ]
    lines += ["", "# For your script. guard sets none of these."]
    lines += [f"#   {label:12}{text}" for label, text in _script_advice(safe)]
    return "\n".join(lines) + "\n"

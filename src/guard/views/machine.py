"""The output of `guard profile` and `guard calibrate`, and the guard.toml that profile writes."""

from collections.abc import Sequence

from guard.core.paths import shown
from guard.core.text import plural
from guard.core.units import GIB, MIB, format_size
from guard.machine.calibrate import Calibration
from guard.machine.profile import HardwareProfile, Protection
from guard.machine.trial import Trial
from guard.policy.suggestions import Suggested
from guard.sensors.hardware import CardProfile
from guard.views.text import field, phrases, section, styled
from guard.views.wording import amount, gpu_label, size, toolkits

_PROTECTION_TITLES = {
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
_WORKS_LABELS = {True: ("yes", "green"), False: ("no", "yellow"), None: ("maybe", "yellow")}


def profile_lines(profile: HardwareProfile) -> list[str]:
    cores = plural(profile.usable_cpu_count, "core")
    if profile.cpu_count != profile.usable_cpu_count:
        cores += f" of {profile.cpu_count}"
    memory = phrases(
        size("{}", profile.ram_total_bytes),
        size("{} available", profile.ram_available_bytes),
        size("swap {}", profile.swap_total_bytes or None),
        size("/dev/shm {}", profile.shm_total_bytes),
    )
    lines = [styled("This machine", "bold"), *field("CPU", phrases(profile.cpu, cores))]
    lines += field("RAM", memory)
    lines += [line for card in profile.gpus for line in _card(card)] or field("GPU", "none")
    lines += _software(profile)
    lines += [line for warning in profile.warnings for line in field("Warning", warning, "yellow")]
    advice = (*_limit_advice(profile.suggested), *_script_advice(profile.suggested))
    lines += section("Safe settings", [line for row in advice for line in field(*row)])
    return lines + section("Protections", [x for p in profile.protections for x in _protection(p)])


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
    return field(gpu_label(card.index), facts) + field("", heat)


def _software(profile: HardwareProfile) -> list[str]:
    if profile.python is None or profile.python_version is None:
        return []
    torch = phrases(
        profile.torch_version or "not installed",
        *toolkits(profile.cuda_version, profile.rocm_version),
    )
    python = phrases(profile.python_version, shown(profile.python))
    return field("Python", python) + field("torch", torch)


def _protection(protection: Protection) -> list[str]:
    answer, style = _WORKS_LABELS[protection.works]
    answer, title = answer.ljust(7), _PROTECTION_TITLES[protection.name].ljust(16)
    first, *rest = field(answer + title, protection.detail)
    dimmed, coloured = styled(f"{answer}{title} ", "dim"), f"{styled(answer, style)}{title} "
    return [first.replace(dimmed, coloured), *rest]


def _limit_advice(safe: Suggested) -> list[tuple[str, str]]:
    rows = [("RAM", f"at most {format_size(safe.max_ram_bytes)}")]
    if safe.max_vram_bytes:
        share = f"{safe.max_vram_fraction:.0%} of a card"
        rows.append(("VRAM", f"at most {share}, {format_size(safe.max_vram_bytes)}"))
    if safe.gpu_pause_temp_c:
        pause = f"hold at {safe.gpu_pause_temp_c:g} °C"
        rows.append(("Heat", f"{pause}, stop at {safe.gpu_abort_temp_c:g} °C"))
    return rows


def _script_advice(safe: Suggested) -> list[tuple[str, str]]:
    workers = plural(safe.loader_workers, "loader worker")
    if safe.gpu_pause_temp_c:  # which is set only on a machine with a GPU
        workers += " for each GPU"
    steps = plural(safe.gradient_accumulation_steps, "step")
    largest = safe.batch_candidates[-1]
    return [
        ("CPU", f"{plural(safe.cpu_threads, 'thread')}, {workers}"),
        ("Precision", f"mixed, with {safe.mixed_precision}" if safe.mixed_precision else "fp32"),
        ("Batches", f"try {','.join(map(str, safe.batch_candidates))} with guard calibrate"),
        ("Accumulate", f"{steps} of {largest} for an effective batch of {safe.effective_batch}"),
    ]


def profile_toml(profile: HardwareProfile) -> str:
    """The safe settings as a guard.toml, less any unenforceable limit: runs would warn of it."""
    safe = profile.suggested
    works = {protection.name: protection.works is not False for protection in profile.protections}
    unit, letter = (MIB, "M") if safe.max_ram_bytes % GIB else (GIB, "G")
    lines = [
        "# Written by guard profile. Each key is an option of guard exec, and a flag wins over it.",
        "",
        f"# Stop a run that holds this much of the {format_size(profile.ram_total_bytes)} of RAM.",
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
            "# Pause a run, to hold its card at this heat.",
            f"gpu-pause-temp = {safe.gpu_pause_temp_c:g}",
            "# Stop it at this heat.",
            f"gpu-abort-temp = {safe.gpu_abort_temp_c:g}",
        ]
    lines += ["", "# For your script. guard sets none of these."]
    lines += [f"#   {label:12}{text}" for label, text in _script_advice(safe)]
    return "\n".join(lines) + "\n"


def trial_line(trial: Trial) -> str:
    if trial.reason:
        return f"batch size {trial.batch_size} is too large: {trial.reason.message.rstrip('.')}."
    peaks = " ".join(
        phrases(size("RAM {}", trial.ram_bytes), size("VRAM {}", trial.vram_bytes or None))
    )
    return f"batch size {trial.batch_size} fits" + (f": {peaks}." if peaks else ".")


def calibration_lines(result: Calibration, sizes: Sequence[int]) -> list[str]:
    caveat = " (no larger one was tried)" if result.largest_batch_size == sizes[-1] else ""
    lines = [f"Largest batch: {result.largest_batch_size}{caveat}"]
    if steps := result.gradient_accumulation_steps:
        use = f"batch size {result.batch_size} with {plural(steps, 'accumulation step')}"
        lines.append(f"For an effective batch of {result.effective_batch}: {use}")
    return lines

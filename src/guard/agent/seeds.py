"""The random state of this process: the seed that it sets, and the state that it began with.

A script that sets no seed gets a new state from the system each time. So the first attempt notes
the one that it got, and a resumed attempt is given the same, to split its data in the same way.
"""

from __future__ import annotations

import sys

from . import faults, project

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MAX_DRAWS = 1000

# By library and process. A forked process also has its parent's.
first_states: dict[str, Any] = {}
earlier_states: Callable[[], dict[str, Any]] = dict  # the same, of the attempt that it resumes
_is_reported = False


def attach(name: str, module: Any) -> None:
    if name == "torch":
        _note_first_seed(name, module.default_generator)
        module.cuda._lazy_call(lambda: _note_cuda_seeds(module.cuda))  # when CUDA is first used
        _watch_seeding(module, "manual_seed")
        return
    key = f"{name} {project.process_name()}"
    earlier = earlier_states().get(key)
    if name == "random":
        if earlier:
            module.setstate((earlier[0], tuple(earlier[1]), earlier[2]))
        first_states[key] = module.getstate()
    else:
        if earlier:
            module.set_state(tuple(earlier))
        kind, words, *rest = module.get_state()
        first_states[key] = [kind, words.tolist(), *rest]
        _note_entropy(module.bit_generator)
    _watch_seeding(module, "seed")


def _note_first_seed(name: str, generator: Any) -> None:
    key = f"{name} {project.process_name()}"
    if key in earlier_states():
        generator.manual_seed(earlier_states()[key])
    first_states[key] = generator.initial_seed()


@faults.guarded
def _note_cuda_seeds(cuda: Any) -> None:
    """torch applies the script's own seed, if it has given one, after this."""
    for card, generator in enumerate(cuda.default_generators):
        _note_first_seed(f"cuda:{card}", generator)


def _note_entropy(bit_generator: Any) -> None:
    """Each `default_rng()` without a seed asks this function of numpy's for one."""
    real = bit_generator.randbits

    def randbits(count: int) -> int:
        key = f"entropy {project.process_name()}"
        drawn, earlier = first_states.setdefault(key, []), earlier_states().get(key, ())
        bits: int = earlier[len(drawn)] if len(drawn) < len(earlier) else real(count)
        if len(drawn) < _MAX_DRAWS:
            drawn.append(bits)
        return bits

    bit_generator.randbits = randbits


def _watch_seeding(module: Any, name: str) -> None:
    """Report the first seed. It stays in place after that: numba and pickle go by its identity."""
    real = getattr(module, name)

    def seed(*arguments: Any, **named: Any) -> Any:
        if not _is_reported:
            _report([*arguments, *named.values()])
        return real(*arguments, **named)

    seed.__name__, seed.__qualname__, seed.__module__ = name, name, module.__name__
    seed.__doc__, seed.__wrapped__ = real.__doc__, real  # type: ignore[attr-defined]
    setattr(module, name, seed)


@faults.guarded
def _report(arguments: list[Any]) -> None:
    global _is_reported
    callers = [frame.f_code for frame in project.stack(sys._getframe())]
    last_module = next((code for code in callers if code.co_name == "<module>"), None)
    is_scripts = last_module is not None and (
        project.is_project_file(last_module.co_filename) or last_module is callers[-1]
    )
    is_workers = any(code.co_name == "_worker_loop" for code in callers)
    if is_scripts and not is_workers and arguments and hasattr(arguments[0], "__index__"):
        from . import reports

        _is_reported = True
        reports.send("seed", seed=int(arguments[0]), process=project.process_name())


def current_state() -> dict[str, Any]:
    """The state of the global generators, as values that `torch.load` takes as weights."""
    state: dict[str, Any] = {"random": sys.modules["random"].getstate()}
    if numpy := sys.modules.get("numpy.random"):
        kind, words, *rest = numpy.get_state()
        state["numpy"] = (kind, words.tolist(), *rest)
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state_all()
    return state


def set_state(state: dict[str, Any]) -> None:
    sys.modules["random"].setstate(state["random"])
    if "numpy" in state:
        __import__("numpy.random").random.set_state(state["numpy"])
    if "torch" in state:
        torch = sys.modules["torch"]
        torch.set_rng_state(state["torch"].clone())
        for card, one in enumerate(state.get("cuda", [])[: torch.cuda.device_count()]):
            torch.cuda.init()  # or the set-up's seed, which also waits for that, would come last
            torch.cuda.set_rng_state(one.clone(), card)

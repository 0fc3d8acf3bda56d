import pytest

from guard.core.units import GIB
from guard.policy.limits import limits_from
from guard.runs.settings import Settings


@pytest.fixture(scope="module")
def limits(tmp_path_factory):
    empty = tmp_path_factory.mktemp("empty")

    def make(total_gib=100, **flags):
        typed = {name.replace("_", "-"): value for name, value in flags.items()}
        return limits_from(Settings(typed, empty), total_gib * GIB)

    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("XDG_CONFIG_HOME", str(empty))
        yield make

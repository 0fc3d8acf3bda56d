import pytest

from support.queueing import Station


@pytest.fixture
def station(project):
    return Station(project)

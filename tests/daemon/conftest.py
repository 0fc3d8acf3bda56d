import pytest

from support.job_queue import QueueHarness


@pytest.fixture
def harness(project):
    return QueueHarness(project)

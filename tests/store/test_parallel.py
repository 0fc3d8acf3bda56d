import threading

import pytest

from guard.store.parallel import in_order


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_item_is_done_once_and_the_results_keep_their_order(threads):
    done = []

    def work(item):
        done.append(item)
        threading.Event().wait(item % 3 / 2000)
        return -item

    assert list(in_order(work, range(200), threads)) == [-item for item in range(200)]
    assert sorted(done) == list(range(200))


def test_the_callers_thread_is_one_of_those_that_work():
    together = threading.Barrier(3, timeout=30)

    def work(_):
        together.wait()
        return threading.get_ident()

    workers = set(in_order(work, range(3), 3))
    assert len(workers) == 3
    assert threading.get_ident() in workers


@pytest.mark.parametrize("bad", range(4))
def test_an_error_reaches_the_caller_and_leaves_no_thread(bad):
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(in_order(lambda item: 1 / (item - bad), range(50), 2))
    assert threading.active_count() == before

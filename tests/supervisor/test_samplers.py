from guard.supervisor.samplers import ReadingSender


def test_the_loop_is_woken_by_the_first_reading_those_near_a_limit_and_the_one_after():
    waking, later = [], []
    sender = ReadingSender(waking.append, later.append)
    for reading, is_near in enumerate([False, False, True, True, False, False]):
        sender.send(reading, wakes=is_near)
    assert (waking, later) == ([0, 2, 3, 4], [1, 5])

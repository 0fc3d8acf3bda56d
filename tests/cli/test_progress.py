import os
import sys

import pexpect

TWO_STAGES = """
import time
from guard.cli.common import progress_bar

with progress_bar() as report:
    report("first", 0, 2000)
    time.sleep(0.8)
    report("first", 2000, 2000)
    input()
    report("second", 100, 2000)
    input()
"""


def test_a_bar_is_never_blank_and_claims_no_time_left_from_the_stage_before():
    with pexpect.spawn(
        sys.executable, ["-c", TWO_STAGES], env=os.environ | {"TERM": "xterm"}, encoding="utf-8"
    ) as child:
        child.expect("first")
        assert "bytes" not in child.before
        child.sendline()
        child.expect(r"second.*?KiB.*?([-\d]:..:..)")
        assert child.match[1] == "-:--:--"
        child.sendline()

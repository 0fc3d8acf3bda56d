"""The program of the keeper: the child's parent, which relays its output and outlives guard.

Without a keeper, killing the supervisor during a pause would leave the tree paused for ever, and a
trainer whose output had no reader would die at its next print, before it could save. Of a
process that guard attached to it is not the parent, and it only wakes that if guard dies.

process/spawn.py runs this file with `python -I -S`. To stay small it imports only the standard
library and the reaper, unless the supervisor dies.
"""

import marshal
import os
import sys
import threading
from contextlib import suppress

if __name__ == "__main__":  # -S leaves site-packages off the path
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))

from guard.process.attached import ExitWatcher
from guard.process.reaper import Reaper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from guard.process.keeper_messages import ReaperConfig

Duties = Reaper  # a supervisor of release 0.1 imports it by this name; see guard/compat


def main(channel: int, child: int) -> None:
    """Obey the supervisor at the other end of socket `channel`, and end the run if it dies."""
    sending = threading.Lock()

    def report(*message: "Any") -> None:
        with sending, suppress(OSError), open(channel, "wb", closefd=False) as file:
            marshal.dump(message, file)

    with open(channel, "rb", closefd=False) as received:
        config: ReaperConfig = marshal.load(received) | {"child": child}
        attached = config.get("attached")
        reaper = ExitWatcher(attached, report) if attached else Reaper(config, report)
        with suppress(EOFError, OSError):
            while (order := marshal.load(received)) != "bye":
                reaper.obey(order)
            os._exit(0)
    sys.path[:] = config["path"]
    if isinstance(reaper, ExitWatcher):
        reaper.tree.unpause()
    from guard.supervisor.orphaned import finish_record, take_over

    if isinstance(reaper, Reaper):
        take_over(config, reaper)
    else:
        with suppress(Exception):  # the next guard command tries again
            finish_record(config)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

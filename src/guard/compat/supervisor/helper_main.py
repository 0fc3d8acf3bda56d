import sys
from typing import cast

from guard.process.worker import WorkerName
from guard.worker_main import main

main(cast(WorkerName, sys.argv[1]))

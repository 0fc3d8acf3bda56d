import sys

from guard.worker_main import main

main("job-entry", *sys.argv[1:])

import sys

from guard.worker_main import main

main("job-recovery", *sys.argv[1:])

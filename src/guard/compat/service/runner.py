import sys

from guard.worker_main import main

main("job-main", *sys.argv[1:])

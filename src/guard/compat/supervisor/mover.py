import sys

from guard.worker_main import main

main("cuda-checkpoint", *sys.argv[1:])

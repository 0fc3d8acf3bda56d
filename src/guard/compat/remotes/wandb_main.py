import sys

from guard.worker_main import main

main("wandb-sdk", *sys.argv[1:])

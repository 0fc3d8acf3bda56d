"""The monitor that one writes oneself: psutil at 1 Hz, and a status file."""

import json
import os
import subprocess
import sys
import time

import psutil

child = subprocess.Popen(sys.argv[1:])
top = psutil.Process(child.pid)
while child.poll() is None:
    try:
        tree = [top, *top.children(recursive=True)]
        status = {
            "ram_bytes": sum(process.memory_info().rss for process in tree),
            "cpu_s": sum(sum(process.cpu_times()[:2]) for process in tree),
            "system_ram_percent": psutil.virtual_memory().percent,
            "disk_free_bytes": psutil.disk_usage(".").free,
        }
    except psutil.Error:
        continue
    with open("status.tmp", "w") as file:
        json.dump(status, file)
    os.replace("status.tmp", "status.json")
    time.sleep(1)

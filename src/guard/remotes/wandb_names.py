"""The keys of guard's rows in W&B. Each has a prefix, to keep clear of the script's own."""

METRICS = "guard/"
READINGS = "guard_readings/"
RUN = "guard_run/"

STEP = f"{METRICS}step"
ATTEMPT = f"{METRICS}attempt"
ELAPSED = f"{READINGS}elapsed_s"
EVENT = f"{RUN}event"
ROW = f"{RUN}row"
TIME = "_timestamp"  # W&B's own

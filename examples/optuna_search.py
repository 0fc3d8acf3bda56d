"""Let Optuna choose a learning rate, and guard's queue run the trials. The daemon must be running.

    python optuna_search.py TRIALS train.py --out {output_dir}

The script must take --lr, and log or print a val_loss.
"""

import json
import subprocess
import sys
import time

import optuna

LIVE = ("queued", "running", "paused", "parked", "stopping")


def guard(*arguments):
    return subprocess.check_output(["guard", *arguments], text=True)


def objective(trial):
    lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    run_id = guard("submit", "--sweep", "search", f"--grid=lr={lr:.3g}", *sys.argv[2:]).strip()
    while (status := json.loads(guard("status", run_id, "--json")))["state"] in LIVE:
        time.sleep(1)
    return status["metrics"]["val_loss"] if status["state"] == "completed" else float("nan")


if __name__ == "__main__":
    study = optuna.create_study(direction="minimize")  # it counts a NaN as a failed trial
    study.optimize(objective, n_trials=int(sys.argv[1]), n_jobs=2)
    print(f"best: lr={study.best_params['lr']:.3g} val_loss={study.best_value}")

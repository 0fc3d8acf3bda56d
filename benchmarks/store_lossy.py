"""Size against loss for `guard store add --sparsify`, on the distilgpt2 of series A.

    python benchmarks/store_lossy.py WORK_DIR      after store.py has made WORK_DIR/series

The fp32 weights of step 100 are sparsified, with and without those of step 20 in the store, then
checked out and evaluated on a fixed sample of the training text.
"""

import argparse
import shutil
from pathlib import Path

import torch
from make_series import MODEL, load_rows
from transformers import AutoModelForCausalLM

from guard.store import Store

CASES = [(True, 0.01), (True, 0.1), (True, 0.3), (False, 0.1), (False, 0.5), (False, 0.9)]
SAMPLE_ROWS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_DIR")
    work = parser.parse_args().work
    folder = work / "lossy"
    folder.mkdir(exist_ok=True)
    base, newest, copy = folder / "step20.pt", folder / "step100.pt", folder / "copy.pt"
    for path, source in ((base, "step0020.pt"), (newest, "step0100.pt")):
        torch.save(torch.load(work / "series/A" / source)["model"], path)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    rows = load_rows()
    sample = rows[:: len(rows) // SAMPLE_ROWS][:SAMPLE_ROWS]

    @torch.no_grad()
    def loss(path: Path) -> float:
        model.load_state_dict(torch.load(path))
        return (
            torch.stack([model(input_ids=b, labels=b).loss for b in sample.split(8)]).mean().item()
        )

    print(f"The loss at step 20 is {loss(base):.3f}.\n")
    print(
        "| Base | Kept | Stored ÷ original | Largest relative error | Loss |\n" + "|---" * 5 + "|"
    )
    for has_base, fraction in [(True, None), *CASES]:
        shutil.rmtree(folder / "runs", ignore_errors=True)
        store = Store(folder / "runs")
        if has_base:
            store.add(base)
        (added,) = store.add(newest, sparsify=fraction)
        store.checkout(added.file.sha256, to=copy, force=True)
        error = max((tensor.relative_error for tensor in added.losses), default=0)
        cells = ["step 20" if has_base else "none", fraction or "all"]
        cells += [
            f"{added.written_bytes / added.file.size_bytes:.3f}",
            f"{error:.2%}",
            f"{loss(copy):.3f}",
        ]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

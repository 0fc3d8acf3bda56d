"""Checkpoint file formats: whether a file is whole, and where its tensors are.

Other packages call `inspect`, `samples` and `values`, which look up a file's format in `registry`.
Each remaining module reads one format, using the types in `base`. None unpickles or imports torch.

To add a format:

1. Write a module with a `check` function, as `safetensors.py` does. The store deduplicates the
   tensors that `check` lists. Add a `load` function if `guard diff` should compare them.
2. Add a row to `FORMATS` in `registry.py`.
3. If its suffix is new, add that to `checkpoints/names.py`, so that runs notice such files.
   Also add it to `SUFFIXES_WITH_MAGIC` in `registry.py` if the format has a magic number, and to
   `_ALWAYS_WEIGHTS` in `checkpoints/validate.py` if it never holds optimizer state.
"""

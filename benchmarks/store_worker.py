"""One add or restore for store.py, by a tool that is a Python library. Prints its times.

The times leave out imports, which for ZipNN include torch's.
"""

import argparse
import json
import os
import shutil
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path


def guard(args: argparse.Namespace) -> Callable[[], None]:
    from guard.store import Store

    for name in ("add", "checkout"):  # a Store imports these, and numpy, only when it needs them
        import_module(f"guard.store.{name}")

    store, newest = Store(args.store), args.files[-1]
    if args.tool == "guard-inplace" and args.action == "add":
        # As for a trainer that overwrites one file: the base has to be decoded from the store.
        newest = shutil.copyfile(newest, args.store.with_name("out") / f"ckpt{newest.suffix}")

    def add() -> None:
        store.add(newest, compression="max" if args.tool == "guard-max" else "fast")
        store.commit(args.files[-1].name)

    return add if args.action == "add" else lambda: store.checkout(store.log()[0].id, to=args.to)


def zipnn(args: argparse.Namespace) -> Callable[[], None]:
    """ZipNN reads its base from the previous original file, and needs both of the same length."""
    from zipnn import ZipNN

    dtype = "bfloat16" if args.files[0].suffix == ".safetensors" else "float32"
    threads = len(os.sched_getaffinity(0))

    def coder(delta: bool) -> ZipNN:
        kind = "byte" if delta else 0
        return ZipNN(bytearray_dtype=dtype, delta_compressed_type=kind, threads=threads)

    def read(path: Path) -> bytes:
        data = path.read_bytes()
        return data + bytes(-len(data) % 4)

    def add() -> None:
        *earlier, newest = args.files
        base = read(earlier[-1]) if earlier else None
        coded = coder(bool(earlier)).compress(read(newest), delta_second_data=base)
        (args.store / newest.name).write_bytes(coded)

    def restore() -> None:
        data = None
        for file in args.files:
            coded = (args.store / file.name).read_bytes()
            data = bytes(coder(data is not None).decompress(coded, delta_second_data=data))
        args.to.write_bytes(memoryview(data)[: args.files[-1].stat().st_size])

    return add if args.action == "add" else restore


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool")
    parser.add_argument("store", type=Path)
    parser.add_argument("action", choices=["add", "restore"])
    parser.add_argument("files", nargs="+", type=Path, help="the series, up to the file meant")
    parser.add_argument("--to", type=Path)
    args = parser.parse_args()
    work = (zipnn if args.tool == "zipnn" else guard)(args)
    cpu_s, wall_s = time.process_time(), time.monotonic()
    work()
    print(json.dumps([time.process_time() - cpu_s, time.monotonic() - wall_s]))


if __name__ == "__main__":
    main()

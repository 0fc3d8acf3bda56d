import hashlib
import os
import tracemalloc

import pytest

from guard.core.hashing import Changed, hash_file, hash_files


@pytest.mark.parametrize("size_bytes", [0, 1, 2**18, 2**23 + 1])
def test_a_file_is_hashed_in_constant_memory_with_progress(tmp_path, size_bytes):
    data = os.urandom(size_bytes)
    (tmp_path / "a").write_bytes(data)
    counts = []
    tracemalloc.start()
    sha256 = hash_file(tmp_path / "a", counts.append)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (sha256, sum(counts)) == (hashlib.sha256(data).hexdigest(), size_bytes)
    assert peak_bytes < 2**20


def grow(path):
    with path.open("ab") as file:
        file.write(bytes(2**19))


def replace(path):
    path.with_name("new").write_bytes(bytes(2**20))
    path.with_name("new").replace(path)


def rewrite(path):
    path.write_bytes(b"x" * 2**20)


@pytest.mark.parametrize("change", [grow, replace, rewrite, lambda path: os.truncate(path, 9)])
def test_a_file_that_changes_while_it_is_read_has_no_hash(tmp_path, change):
    path = tmp_path / "a"
    path.write_bytes(bytes(2**20))
    os.utime(path, (1, 1))
    with pytest.raises(Changed):
        hash_file(path, lambda _: change(path))


def test_many_files_each_get_a_hash_or_an_error_in_order(tmp_path):
    paths = [tmp_path / str(number) for number in range(20)]
    for path in paths[2:]:
        path.write_text(path.name)
    os.mkfifo(paths[1])
    outcomes = hash_files(paths)
    assert list(outcomes) == paths
    assert all(isinstance(outcomes[path], OSError) for path in paths[:2])
    assert all(outcomes[p] == hashlib.sha256(p.name.encode()).hexdigest() for p in paths[2:])


def test_an_interrupt_ends_the_hashing_of_many_files(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    for name in "ab":
        (tmp_path / name).write_text(name)
    with pytest.raises(KeyboardInterrupt):
        hash_files(tmp_path.iterdir(), interrupt)

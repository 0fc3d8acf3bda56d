"""Valid checkpoints, written with the standard library alone, so a tiny trainer starts at once.

`seed` decides the weights: equal arguments give equal bytes.
"""

import io
import json
import random
import struct
import zipfile
from pathlib import Path


def safetensors_bytes(*, step=None, optimizer=False, size_bytes=1024, seed=0):
    data = weights(size_bytes, seed)
    names = ["weight", "optimizer.exp_avg"][: 1 + optimizer]
    return pack_safetensors({name: ("F32", [len(data) // 4], data) for name in names}, step)


def pack_safetensors(tensors, step=None):
    """`tensors` maps a name to (dtype, shape, bytes)."""
    header = {} if step is None else {"__metadata__": {"step": str(step)}}
    end = 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + b"".join(data for *_, data in tensors.values())


def torch_bytes(*, step=None, optimizer=False, size_bytes=1024, seed=0, nan=False):
    """What torch.save writes for {"model": {"weight": …}, "step": …, "optimizer": …}."""
    data = struct.pack("<f", float("nan")) * (size_bytes // 4) if nan else weights(size_bytes, seed)
    top = {"model": _dict({"weight": _tensor("0", len(data) // 4)})}
    if step is not None:
        top["step"] = _int(step)
    if optimizer:
        state = _dict({"weight": _dict({"exp_avg": _tensor("1", len(data) // 4)})})
        top["optimizer"] = _dict({"state": state, "param_groups": b"]"})
    return pack_torch(b"\x80\x02" + _dict(top) + b".", [data] * (1 + optimizer))


def pack_torch(pickle, storages=()):
    members = {"data.pkl": pickle, "byteorder": b"little", "version": b"3\n"}
    members |= {f"data/{key}": data for key, data in enumerate(storages)}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return buffer.getvalue()


def stable_baselines_members(*, step=2048, policy=None):
    """The members of a model that stable-baselines3 saved, in the order that it writes them."""
    return {
        "data": json.dumps({"policy_class": {":type:": "abc.ABCMeta"}, "num_timesteps": step}),
        "policy.pth": policy or torch_bytes(),
        "policy.optimizer.pth": torch_bytes(optimizer=True),
        "_stable_baselines3_version": "2.9.2",
    }


def write_safetensors(path, **options):
    return _write(path, safetensors_bytes(**options))


def write_torch(path, **options):
    return _write(path, torch_bytes(**options))


def weights(size_bytes, seed):
    """float32 values between 0.5 and 2."""
    data = bytearray(random.Random(seed).randbytes(size_bytes // 4 * 4))
    data[3::4] = b"\x3f" * (size_bytes // 4)
    return bytes(data)


def _write(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def _text(text):
    return b"X" + struct.pack("<I", len(text)) + text.encode()


def _int(number):
    return b"J" + struct.pack("<i", number)


def _tuple(*items):
    return b"(" + b"".join(items) + b"t"


def _dict(items):
    return b"}(" + b"".join(_text(key) + value for key, value in items.items()) + b"u"


def _tensor(key, count):
    storage = _tuple(
        _text("storage"), b"ctorch\nFloatStorage\n", _text(key), _text("cpu"), _int(count)
    )
    hooks = b"ccollections\nOrderedDict\n)R"
    args = _tuple(storage + b"Q", _int(0), _tuple(_int(count)), _tuple(_int(1)), b"\x89", hooks)
    return b"ctorch._utils\n_rebuild_tensor_v2\n" + args + b"R"

"""stable-baselines3's models: a zip of JSON named `data`, and a torch file for each state dict."""

from collections.abc import Callable

from guard.formats import json
from guard.formats.base import ByteRange, Contents, Torn, Unchecked
from guard.formats.zip import ZipMember

_LAST_MEMBER = "_stable_baselines3_version"  # only a description of the machine follows it


def is_model(members: list[ZipMember]) -> bool:
    """Whether stable-baselines3 wrote the zip, even if it did not get to the end."""
    names = [member.name for member in members]
    if _LAST_MEMBER in names:
        return True
    return names[:1] == ["data"] and b'"policy_class"' in members[0].data.head(4096)


def check_members(
    members: list[ZipMember], check_torch: Callable[[ByteRange], Contents]
) -> Contents:
    """An interrupted save still closes its zip, around the members that it had written."""
    if not any(member.name == _LAST_MEMBER for member in members):
        raise Torn(f"it has no {_LAST_MEMBER}, which is written after the weights")
    if any(member.compressed for member in members):
        raise Unchecked("it was compressed after stable-baselines3 saved it")
    contents = Contents("stable-baselines3")
    for member in members:
        if member.name == "data":
            contents.step = json.check(member.data).step
        elif member.name.endswith(".pth"):
            part = check_torch(member.data)
            contents.has_optimizer |= part.has_optimizer
            contents.has_tensors |= part.has_tensors
    return contents

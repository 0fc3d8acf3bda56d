"""Starts guard's agent in this Python, and then runs the `sitecustomize` that this one hides.

`guard exec` puts this folder first on PYTHONPATH. Any Python may import this file, however old.
"""

import os
import sys


def _start_agent(package):  # type: (str) -> None
    """Import the agent under a name of its own, since guard need not be installed here."""
    machinery = sys.modules["_frozen_importlib_external"]  # importlib.util would add 4 ms
    spec = machinery.spec_from_file_location("_guard_agent", package + "/__init__.py")
    agent = sys.modules[spec.name] = sys.modules["_frozen_importlib"].module_from_spec(spec)
    spec.loader.exec_module(agent)
    if os.environ.get("GUARD_PIN"):
        __import__("_guard_agent.pinned").pinned.install(os.environ["GUARD_PIN"])
    if os.environ.get("GUARD_AGENT"):
        agent.start()


def _run_the_hidden_one():  # type: () -> None
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_here = os.path.dirname(__file__)
sys.path[:] = [_folder for _folder in sys.path if _folder != _here]
try:
    _is_wanted = os.environ.get("GUARD_AGENT") or os.environ.get("GUARD_PIN")
    if _is_wanted and "_guard_agent" not in sys.modules and sys.hexversion >= 0x03090000:
        _start_agent(os.path.dirname(_here))
finally:
    _run_the_hidden_one()

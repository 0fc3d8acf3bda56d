from types import ModuleType

import pytest

from guard.agent.project import is_project_file, is_project_module


@pytest.mark.parametrize(
    ("file", "is_own"),
    [
        ("/home/a/my-packages/vision/train.py", True),
        ("/home/a/.venv/lib/python3.11/site-packages/timm/train.py", False),
        ("/usr/lib/python3/dist-packages/timm/train.py", False),
    ],
)
def test_only_an_installer_s_folder_makes_a_file_a_library_s(file, is_own):
    assert is_project_file(file) == is_own


@pytest.mark.parametrize(
    ("name", "is_own"), [("pytest.generated.kernel", False), ("own.net", True)]
)
def test_a_module_that_a_library_generates_is_the_librarys(name, is_own):
    module = ModuleType(name)
    module.__file__ = "/tmp/cache/kernel.py"
    assert is_project_module(module) == is_own

import pytest

from guard.agent.project import is_project_file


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

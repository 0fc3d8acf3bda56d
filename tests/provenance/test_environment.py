import json
import platform
import venv

import pytest

from guard.provenance.secret_names import MARKER

from support.provenance import files_holding, gathered, rewrite, write


@pytest.fixture
def site(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    return next(tmp_path.glob("env/lib/*/site-packages"))


def installed(name, version):
    return {f"{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"}


@pytest.mark.parametrize(
    ("cuda", "hip"), [("12.8", None), (None, "6.4.1"), (None, None)], ids=["cuda", "rocm", "cpu"]
)
def test_versions_are_the_childs_and_torch_is_not_imported(tmp_path, site, cuda, hip):
    version = f"__version__ = '2.7.0+x'\ncuda: Optional[str] = {cuda!r}\nhip = {hip!r}\n"
    write(site, installed("torch", "2.7.0"))
    write(site, {"torch/__init__.py": "raise SystemExit(1)", "torch/version.py": version})
    found = gathered(tmp_path, "env/bin/python", "-m", "train")
    env = found.env
    assert (env.python, env.python_version) == (
        f"{tmp_path}/env/bin/python",
        platform.python_version(),
    )
    assert (env.torch_version, env.cuda_version, env.rocm_version) == ("2.7.0+x", cuda, hip)
    assert found.run.resolve(env.packages).read_text() == "torch==2.7.0\n"
    assert not env.changed and found.hardware.cpu_count >= 1


def test_secrets_stay_out_of_variables_and_package_urls(tmp_path, site, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "hunter2")
    monkeypatch.setenv("HF_ENDPOINT", "https://ada:hunter2@example.com")
    monkeypatch.setenv("UNRELATED", "hunter2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    origin = {"url": "https://hunter2@example.com/a", "vcs_info": {"vcs": "git", "commit_id": "f0"}}
    write(site, installed("a", "1") | {"a-1.dist-info/direct_url.json": json.dumps(origin)})
    found = gathered(tmp_path, python=f"{tmp_path}/env/bin/python")
    assert files_holding("hunter2", found.run.path) == []
    assert found.env.variables["WANDB_API_KEY"] == MARKER
    assert found.env.variables["CUDA_VISIBLE_DEVICES"] == "1"
    assert {"WANDB_API_KEY", "HF_ENDPOINT"} <= {r.key for r in found.redactions}
    packages = found.run.resolve(found.env.packages).read_text()
    assert packages == f"a==1  # git+https://{MARKER}@example.com/a@f0\n"


def test_a_package_installed_after_the_start_is_marked(tmp_path, site):
    def install():
        rewrite(tmp_path / "clock", "")
        write(site, installed("a", "1"))

    assert gathered(tmp_path, "env/bin/python", "t.py", meanwhile=install).env.changed


def test_an_interpreter_that_fails_costs_only_its_own_facts(tmp_path):
    found = gathered(tmp_path, python="/bin/false")
    assert found.troubles == ["could not record the run's packages: false failed: exit status 1"]
    assert found.env.python_version is None and found.env.platform.startswith("Linux")

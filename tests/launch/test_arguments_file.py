import json

import pytest
import yaml

from support.trainers import script

LIKE_HUGGING_FACE = """
import json, yaml
# parser = HfArgumentParser(...); args = parser.parse_json_file(...); args.resume_from_checkpoint
[path] = sys.argv[1:]
args = yaml.safe_load(open(path)) if path.endswith(".yaml") else json.load(open(path))
print(json.dumps(args))
if "resume_from_checkpoint" not in args:
    save(args["output_dir"] + "/step-1.pt", step=1)
    sys.exit(1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dump"), [("a.json", json.dumps), ("a.yaml", yaml.safe_dump)])
def test_a_script_that_takes_one_file_gets_its_options_in_a_copy(project, name, dump):
    settings = {"output_dir": "out", "lr": 1e-05, "tags": ["a"]}
    file = project.write(name, dump(settings))
    project.guard("exec", script(project, LIKE_HUGGING_FACE), name, expect=1)

    branched = json.loads(project.guard("branch", "--", "--lr", "3e-4", "--bf16").stdout)
    assert (branched["lr"], branched["bf16"]) == (3e-4, True)
    assert branched["output_dir"] == str(project.latest / "output")
    point = {"resume_from_checkpoint": str(project.path / "out/step-1.pt")}
    assert json.loads(project.guard("resume", "train").stdout) == settings | point
    assert file.read_text() == dump(settings)

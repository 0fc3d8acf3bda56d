import re

import pexpect

from support.records import make_run


def test_tab_in_bash_completes_runs_sweeps_commands_and_files(project):
    run = make_run(project, "s,lr=1e-3,note=a b", sweep="lr-search")
    make_run(project, "plain")
    project.write("train.py")
    env = project.env | {"HISTFILE": "/dev/null", "INPUTRC": "/dev/null", "TERM": "xterm"}
    options = {"cwd": project.path, "env": env, "encoding": "utf-8", "dimensions": (50, 300)}
    with pexpect.spawn("bash", ["--norc"], timeout=60, **options) as shell:
        shell.sendline('eval "$(guard completion bash)"; echo "ready$?"')
        shell.expect("ready0")
        for typed, word in {
            "show s,lr=1": "s,lr=1e-3,note=a b",
            f"rm plain '{run.id[:16]}": run.id,
            "prune --sweep=l": "--sweep=lr-search",
            "help queue ca": "cancel",
            "exec tr": "train.py",
        }.items():
            shell.send(f"guard {typed}\t\x01printf '<%s>' \x05; echo \"done$?\"\r")
            shell.expect("done0")
            assert re.findall("<([^%>]*)>", shell.before)[-1] == word

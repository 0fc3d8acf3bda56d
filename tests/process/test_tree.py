import subprocess

from guard.process.tree import Tree

from support.waiting import wait_for


def test_a_kill_reaches_children_that_no_subreaper_would_keep_in_view(project):
    chain = "chain() { if [ $1 = 0 ]; then : >ready; sleep 99; else (chain $(($1 - 1))); :; fi; }"
    command = ["sh", "-c", f"{chain}; chain 30"]
    with subprocess.Popen(command, cwd=project.path, env=project.env) as top:
        project.wait_file("ready")
        Tree(lambda: [top.pid]).kill()
    wait_for(lambda: not project.processes(), timeout_s=10)

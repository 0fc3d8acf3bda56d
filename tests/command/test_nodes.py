import shlex

import pytest

from guard.command.nodes import node_layout

STEP = {"SLURM_STEP_NUM_NODES": "2", "SLURM_NNODES": "2", "SLURM_NODEID": "1"}


@pytest.mark.parametrize(
    ("command", "environment", "nodes", "number", "world_size"),
    [
        ("torchrun --nnodes 2 --node-rank 1 --nproc-per-node 4 t.py", {}, 2, 1, 8),
        ("python -m torch.distributed.run --nnodes=3 --node_rank=2 t.py", {}, 3, 2, None),
        ("torchrun --nnodes 1:4 --nproc-per-node 2 t.py", {}, 4, None, None),
        ("torchrun --nproc-per-node 2 t.py --nnodes 5", {}, 1, None, 2),
        ("torchrun t.py", {"PET_NNODES": "2", "PET_NODE_RANK": "1"}, 2, 1, None),
        ("torchrun --nnodes 2 t.py", STEP, 2, 1, None),
        ("torchrun --nnodes 2 t.py", STEP | {"SLURM_STEP_NUM_NODES": "1"}, 2, None, None),
        ("bash -c 'torchrun --nnodes $N --node-rank $R t.py'", STEP, 2, 1, None),
        ("accelerate launch --num_machines 2 --machine_rank 1 --num_processes 8 t.py", {}, 2, 1, 8),
        ("bash run.sh", {"NNODES": "4", "NODE_RANK": "3"}, 4, 3, None),
        ("python prepare.py", {"NNODES": "4"}, 1, None, None),
        ("python prepare.py", {"SLURM_NNODES": "4", "SLURM_NODEID": "0"}, 1, None, None),
        ("python graph.py --num_nodes 100", {}, 1, None, None),
    ],
)
def test_the_layout_is_read_from_the_launcher_and_then_the_environment(
    command, environment, nodes, number, world_size
):
    layout = node_layout(shlex.split(command), environment)
    assert (layout.nodes, layout.number, layout.world_size) == (nodes, number, world_size)


def test_a_command_that_starts_the_other_nodes_itself_has_no_other_guards():
    assert not node_layout(["srun", "torchrun", "--nnodes", "2", "t.py"], {}).has_other_guards

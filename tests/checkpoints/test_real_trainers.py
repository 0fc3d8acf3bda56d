"""guard's assumptions about how frameworks save, checked against the real frameworks."""

import pytest

SCRIPT = """
    import accelerate, torch, torch.distributed.checkpoint as dcp, transformers
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    arguments = transformers.TrainingArguments(
        "hf", max_steps=4, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 8
    stdout, sys.stdout = sys.stdout, sys.stderr
    transformers.Trainer(model, arguments, train_dataset=data).train()
    linear = torch.nn.Linear(2, 2)
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(linear, torch.optim.Adam(linear.parameters()))
    accelerator.save_state("state")
    dcp.save(linear.state_dict(), checkpoint_id="sharded", no_dist=True)
    sys.stdout = stdout
    pause()
"""


@pytest.mark.trainers
def test_real_saves_are_each_one_intact_checkpoint(begin):
    run = begin().track()
    run.spawn(SCRIPT)
    run.finish()
    assert run.table("state", "role") == [
        ("hf/checkpoint-2", "intact", "resume"),
        ("hf/checkpoint-4", "intact", "resume"),
        ("state", "intact", "resume"),
        ("sharded", "intact", "weights"),
    ]
    assert [found.step for found in run.checkpoints()[:2]] == [2, 4]

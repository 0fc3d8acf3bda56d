"""TRL's SFTTrainer on a tiny GPT-2: 3 epochs of 6 steps."""

import datasets
import tokenizers
import transformers
import trl
from common import WORDS, at, note_result


class Moments(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        at(f"step {state.global_step + 1}")

    def on_prediction_step(self, args, state, control, **_):
        at(f"evaluation {state.global_step}")


transformers.set_seed(7)
words = ["end", *"abcdefg"]
vocabulary = tokenizers.Tokenizer(
    tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "end")
)
vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="end")
texts = [
    " ".join(words[1 + row * place % 7] for place in range(2 + row % 5)) + " " for row in range(24)
]
rows = datasets.Dataset.from_dict({"text": texts})
config = transformers.GPT2Config(vocab_size=8, n_positions=16, n_embd=8, n_layer=1, n_head=1)
lora = None
if "lora" in WORDS:
    import peft

    lora = peft.LoraConfig(r=2, lora_dropout=0.2, task_type="CAUSAL_LM")
args = trl.SFTConfig(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    save_strategy="no",
    learning_rate=0.01,
    logging_steps=4,
    use_cpu=True,
    bf16=False,
    report_to=[],
)
trainer = trl.SFTTrainer(
    transformers.GPT2LMHeadModel(config),
    args,
    train_dataset=rows,
    eval_dataset=rows,
    processing_class=tokenizer,
    callbacks=[Moments()],
    peft_config=lora,
)
trainer.train()
logged = [
    [line.get(name, 0) for name in ("loss", "mean_token_accuracy", "num_tokens")]
    for line in trainer.state.log_history
]
columns = [name for line in trainer.state.log_history for name in line]
note_result(*trainer.model.state_dict().values(), logged, trainer.state.total_flos, columns)

"""What a metric's name says: whether it is a result, a setting, a secret or a loss."""

import re
from functools import lru_cache

_MAX_NAME_LENGTH = 200
_WORD = re.compile(r"[^\W_]+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")

_STEP = re.compile(r"((trainer )?global ?|(train|training) )?(step|iter|iteration)( num)?")
_LOSS = re.compile(r"\w*loss(es)?\d*|nll")
_RESULTS = (
    "acc|accuracy|ppl|perplexity|f1|auc|auroc|bleu|rouge|rougel|wer|cer|mae|mse|rmse|mape|map|iou"
    "|miou|dice|psnr|ssim|fid|reward|precision|recall|top|err|error|kl|score|r2|bpc|bpb|elbo|ndcg"
    "|mrr"
)
_RESULT = re.compile(rf"({_RESULTS})\d*")
HINT = re.compile(f"loss|nll|{_RESULTS}")  # a quick test: text with no match has no result
_SETTING = re.compile(
    r"weight|weights|scale|coef|coeff|coefficient|lambda|alpha|beta|gamma|eps|epsilon|decay|every"
    r"|interval|freq|frequency|threshold|thresh|tol|tolerance|type|fn|patience|size|seed|steps"
    r"|epochs|iters|num|factor|margin|smoothing|clip|target|rank|pid|port|workers|dropout|batch"
    r"|momentum|warmup|id|idx|code|k|p|window|dim|gpu|device|line"
)
_COMPANIONS = (("epoch",), ("lr",), ("learning", "rate"), ("grad", "norm"), ("train", "runtime"))
_SECRET_ANYWHERE = re.compile(r"passw|passphrase|secret|credential|apikey")
_SECRET_LAST = re.compile(r"\w*token|(access|auth|private)?key|pwd|pin|otp|auth|cookie")
_NOT_THE_LOSS_ITSELF = {
    *("best", "min", "minimum", "lowest", "max", "maximum", "prev", "previous", "old"),
    *("std", "var", "delta", "ratio"),
}
_HELD_OUT = {"val", "valid", "validation", "eval", "test", "dev"}


@lru_cache(maxsize=512)
def words(name: str) -> tuple[str, ...]:
    """The name's words in lower case: `val/boxLoss` has val, box and loss."""
    return tuple(_WORD.findall(_CAMEL_HUMP.sub(" ", name).lower()))


def is_step(name: str) -> bool:
    return _STEP.fullmatch(" ".join(words(name))) is not None


def is_epoch(name: str) -> bool:
    return words(name) == ("epoch",)


@lru_cache(maxsize=512)
def is_recordable(name: str) -> bool:
    """Whether the name is no secret's: `loss_per_token` may be recorded, `hf_token` may not."""
    if len(name) > _MAX_NAME_LENGTH or not (parts := words(name)):
        return False
    return not (
        _SECRET_ANYWHERE.search("".join(parts))
        or (_SECRET_LAST.fullmatch(parts[-1].rstrip("0123456789")) and "per" not in parts)
    )


@lru_cache(maxsize=512)
def is_setting(name: str) -> bool:
    """Whether this is a setting: `loss_weight` and `grad_acc` are; `batch_loss` is not."""
    parts = words(name)
    if parts and _is_result_word(parts[-1]):
        return parts[0] in ("grad", "gradient", "lambda", "weight", "w", "target", "use", "mixed")
    return any(map(_SETTING.fullmatch, parts)) and "second" not in parts


@lru_cache(maxsize=512)
def is_result(name: str) -> bool:
    """Whether this is one of the measures that models are commonly judged by."""
    return any(map(_is_result_word, words(name))) and not is_setting(name)


def is_companion(name: str) -> bool:
    """Whether this counts as a metric only beside a result, as `lr` does. Alone it is a setting."""
    return words(name) in _COMPANIONS


def is_loss(name: str) -> bool:
    """Whether this names a loss. `best_loss` does not count, since it starts out infinite."""
    parts = words(name)
    named = any(map(_LOSS.fullmatch, parts))
    return named and _NOT_THE_LOSS_ITSELF.isdisjoint(parts) and not is_setting(name)


def is_whole_loss(name: str) -> bool:
    """Whether this is the total training loss, like `train/total_loss` and unlike `mask_loss`."""
    return set(words(name)) - {"train", "training", "total", "step"} == {"loss"}


def is_held_out(name: str) -> bool:
    """Whether this is measured on a validation or test set."""
    return not _HELD_OUT.isdisjoint(words(name))


@lru_cache(maxsize=512)
def identity(name: str, *, in_summary: bool) -> str:
    """A key that is the same however a logger spells the name: `loss`, `train/loss`, `Loss/train`.

    In the summary that Hugging Face's Trainer ends with, `train_loss` is the whole run's mean, and
    so a different metric.
    """
    parts = ["val" if part in ("valid", "validation") else part for part in words(name)]
    if "train" in parts and not (in_summary and name.startswith("train_")):
        parts.remove("train")
    return " ".join(sorted(parts))


def _is_result_word(word: str) -> bool:
    return bool(_LOSS.fullmatch(word) or _RESULT.fullmatch(word))

"""What a metric's name says: whether it is a result, a setting, a secret or a loss."""

import re
from functools import lru_cache

_MAX_NAME_LENGTH = 200
_WORD = re.compile(r"[^\W_]+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")

_STEP = re.compile(
    r"((trainer )?global ?|(train|training) )?(step|iter|iteration)( num)?|(time )?total timesteps"
)
_LOSS = re.compile(r"\w*loss(es)?\d*|nll")
# Scores, by which way is better. In each list, the earlier ones are preferred for ranking.
_HIGHER_IS_BETTER = (
    "acc|accuracy|top|map|f1|auc|auroc|miou|iou|dice|bleu|rouge|rougel|psnr|ssim|ndcg|mrr|r2|reward"
    "|rew|score|precision|recall"
)
_LOWER_IS_BETTER = "ppl|perplexity|wer|cer|err|error|mae|mse|rmse|mape|fid|bpc|bpb"
_SCORES = f"{_LOWER_IS_BETTER}|{_HIGHER_IS_BETTER}".split("|")
_RESULTS = "|".join([*_SCORES, "kl", "elbo"])
_RESULT = re.compile(rf"({_RESULTS})\d*")
HINT = re.compile(f"loss|nll|{_RESULTS}")  # a quick test: text with no match has no result
_NEVER_A_SETTING = {"acc", "accuracy", "ppl", "perplexity", "f1", "auc", "bleu", "wer", "cer"}
_SETTING = re.compile(
    r"weight|weights|scale|coef|coeff|coefficient|lambda|alpha|beta|gamma|eps|epsilon|decay|every"
    r"|interval|freq|frequency|threshold|thresh|tol|tolerance|type|fn|patience|size|seed|steps"
    r"|epochs|iters|num|factor|margin|smoothing|clip|target|rank|pid|port|workers|dropout|batch"
    r"|momentum|warmup|id|idx|code|k|p|window|dim|gpu|device|line"
)
_COMPANIONS = (("epoch",), ("lr",), ("learning", "rate"), ("grad", "norm"), ("train", "runtime"))
_SECRET_ANYWHERE = re.compile(r"passw|passphrase|secret|credential|apikey")
_SECRET_LAST = re.compile(r"\w*token|(access|auth|private)?key|pwd|pin|otp|auth|cookie")
_NOT_THE_RESULT_ITSELF = {
    *("best", "min", "minimum", "lowest", "max", "maximum", "highest", "prev", "previous", "old"),
    *("std", "var", "delta", "ratio"),
}
AVERAGES = {"average", "avg", "mean"}
_HELD_OUT = {"val", "valid", "validation", "eval", "test", "dev"}


@lru_cache(maxsize=512)
def words(name: str) -> tuple[str, ...]:
    """The name's words in lower case: `val/boxLoss` has val, box and loss."""
    return tuple(_WORD.findall(_CAMEL_HUMP.sub(" ", name).lower()))


@lru_cache(maxsize=512)
def is_step(name: str) -> bool:
    return _STEP.fullmatch(" ".join(words(name))) is not None


@lru_cache(maxsize=512)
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


@lru_cache(maxsize=512)
def may_be_setting(name: str) -> bool:
    """Whether settings have this result's name too: `iou` may be a threshold."""
    return not (is_held_out(name) or is_whole_loss(name) or _NEVER_A_SETTING & set(words(name)))


def is_companion(name: str) -> bool:
    """Whether this counts as a metric only beside a result, as `lr` does. Alone it is a setting."""
    return words(name) in _COMPANIONS


def is_loss(name: str) -> bool:
    """Whether this names a loss. `best_loss` does not count, since it starts out infinite."""
    parts = words(name)
    named = any(map(_LOSS.fullmatch, parts)) and "ppl" not in parts
    return named and _NOT_THE_RESULT_ITSELF.isdisjoint(parts) and not is_setting(name)


def score_rank(name: str) -> int | None:
    """How fit a result other than a loss is to rank models by: 0 is the fittest, and None unfit."""
    parts = words(name)
    if is_loss(name) or is_setting(name) or not _NOT_THE_RESULT_ITSELF.isdisjoint(parts):
        return None
    found = (match[1] for match in map(_RESULT.fullmatch, parts) if match)
    return min((_SCORES.index(word) for word in found if word in _SCORES), default=None)


@lru_cache(maxsize=512)
def has_direction(name: str) -> bool:
    """Whether the name says which way is better. If so, `is_higher_better` has the answer."""
    return is_loss(name) or score_rank(name) is not None


@lru_cache(maxsize=512)
def is_higher_better(name: str) -> bool:
    rank = score_rank(name)
    return rank is not None and _SCORES[rank] in _HIGHER_IS_BETTER.split("|")


@lru_cache(maxsize=512)
def is_whole_loss(name: str) -> bool:
    """Whether this is the total training loss, like `train/total_loss` and unlike `mask_loss`."""
    return set(words(name)) - {"train", "training", "total", "step"} == {"loss"}


def is_held_out(name: str) -> bool:
    """Whether this is measured on a validation or test set."""
    return not _HELD_OUT.isdisjoint(words(name))


@lru_cache(maxsize=512)
def importance(name: str) -> tuple[bool, ...]:
    """A sort key for when room is short: results of validation, test and training, then the rest.

    In each, the whole loss comes first, then scores, and then the parts of the loss.
    """
    parts = set(words(name))
    is_judged = has_direction(name)
    is_total = is_loss(name) and parts - _HELD_OUT <= {"loss", "train", "training", "total"}
    is_validation = is_judged and is_held_out(name)
    return not is_judged, not is_validation, "test" in parts, not is_total, is_loss(name)


@lru_cache(maxsize=512)
def identity(name: str, *, in_summary: bool) -> str:
    """A key that is the same however a logger spells the name: `loss`, `train/loss`, `Loss/train`.

    In the summary that Hugging Face's Trainer ends with, `train_loss` is the whole run's mean, and
    so a different metric.
    """
    parts = ["val" if part in ("valid", "validation") else part for part in words(name)]
    if name.startswith("lm loss"):  # Megatron's tag for the loss that it prints
        parts.remove("lm")
    if "train" in parts and not (in_summary and name.startswith("train_")):
        parts.remove("train")
    return " ".join(sorted(parts))


def _is_result_word(word: str) -> bool:
    return bool(_LOSS.fullmatch(word) or _RESULT.fullmatch(word))

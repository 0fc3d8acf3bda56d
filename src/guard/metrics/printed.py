"""The metrics in one printed line: `loss=0.31`, `val loss 0.4`, a dict, a progress bar.

Scripts print settings and summaries in the same ways. A setting is left out, and a summary gets a
name of its own, such as `best_val_loss`. Lines come in lower case.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from guard.metrics import names

Fields = list[tuple[str, str]]

_PAIR = re.compile(
    r"""
    (?<![\w/.@-])
    (?P<summary>(?:best|min|minimum|lowest|max|maximum|highest|prev|previous|average|avg|mean)\ )?
    (?P<before>(?:train|training|val|valid|validation|test|eval|grad|learning)\ )?
    (?P<name>[a-z_][\w/.@-]{0,80}+)
    (?:["']?\ *+(?P<sign>[=:])\s*+|\ ++)
    (?:tensor\(|np\.float\d\d\(|["'\[])?\ *+
    (?P<value>\d{1,3}(?:,\d{3})+(?![\d.])
      | [-+]?(?:(?:\d{1,20}+(?:\.\d++)?|\.\d++)(?:e[-+]?\d{1,3})?|nan|inf(?:inity)?))
    (?:(?P<of>\ ?/\ *+\d)|(?![\w-]|\.\w|[:,]\d|%\|))
    """,
    re.VERBOSE,
)
# Names the set that the values after it were measured on: `val:`, `[test]`, `Validation epoch 2`.
_HEADING = re.compile(
    r"""
    (?<![\w/.=:-])(train|val|valid|validation|test|eval)(?:ing|uation|uating)?(?:\ set|\ results)?
    (?: \]
      | :(?!\ *[-\d.])                  # with a number, it is a value's own name
      | \ [-|]\ (?!info|debug|warn)     # before a level, it is a logger's
      | \ (?=(?:epoch|step|iter)\b))
    """,
    re.VERBOSE,
)
_NO_METRICS = re.compile(
    r"""
    (?:namespace|arguments|config|args)\(      # settings
    | ^\ {4}\S.*\ =\                           # a traceback's source
    | ^\ {5,}"                                 # nested JSON, whose names are on other lines
    | \|\ +0/\d                                # a progress bar at 0, whose loss may be NaN
    """,
    re.VERBOSE,
)
_SETTINGS_HEADING = re.compile(
    r"\b(?:args|arguments|config(?:uration)?|cfg|settings|options|hparams|hyper-?parameters) ?[:=]"
)
_BEST = re.compile(r"""(?<![\w/.=-])best(?![\w/.-]|["']?\ ?[=:]\ ?[-\d])""")
_COUNTER_FIRST = re.compile(r" (?:at|after|for|in) ((?:step|iter|iteration|epoch) \d+):( +\S+)")
_REACHED = re.compile(r"' reached (\S+) \(best \S+\)")  # Lightning's ModelCheckpoint
_WORD_VALUE = re.compile(r"[=:] ?(?:true|false|none|null)\b")
_ONE_SETTING = re.compile(r"""[\s"'{-]*+([a-z_][\w./-]*+)["']?\s*+[=:]\s*+([^=:]*)""")

_MEGATRON = re.compile(r"\biteration +\d+(?:/ *\d+| on \w+ set)? \| ")
_MEGATRON_HEADING = re.compile(r"(validation)\S* loss at iteration \d+(?: on (test) set)?")
_MEGATRON_NAME = re.compile(r"(?<=\| )(?:lm (?=loss))?([a-z][\w -]{0,80}?)(?: value)?(?=: )")


class _Pair(NamedTuple):
    name: str
    split: str  # the set that the last heading before it names, such as "val"
    value: str
    summary: str  # the word before the name, such as "best" or "average"
    has_sign: bool  # it has `=` or `:`, and not only a space
    is_fraction: bool  # as in 100/600


def metrics_in(line: str, neighbours: Sequence[str], printed: set[str]) -> Fields:
    """The names and values of a line's metrics; none unless it has a result, such as a loss.

    If it also has a step or an epoch, every `name=number` that is not a setting counts.
    `neighbours` are the lines around it. `printed` has the results of earlier lines, and gains
    this one's.
    """
    if _NO_METRICS.search(line):
        return []
    line = _in_plain_form(line)
    matches, headings = list(_PAIR.finditer(line)), list(_HEADING.finditer(line))
    pairs = [_pair(match, headings) for match in matches]
    has_epoch = any(names.is_epoch(pair.name) for pair in pairs)
    has_counter = has_epoch or any(names.is_step(pair.name) for pair in pairs)
    results = [pair for pair in pairs if _is_result(pair, has_counter)]
    if not results or _are_settings(line, pairs, results, neighbours):
        return []
    best = _BEST.search(line) if "best" in line else None
    if best and best.start() <= matches[0].start("name"):  # "Best epoch: 3, val loss 0.2"
        return [(f"best_{_in_split(pair)}", pair.value) for pair in results]
    printed.update(_in_split(pair) for pair in results if not pair.summary)
    fields = []
    for pair in pairs:
        if pair in results:
            fields.append((_result_name(pair, printed), pair.value))
        elif _is_recorded_beside_a_result(pair, has_counter, has_epoch):
            fields.append((f"{pair.summary}_{pair.name}".removeprefix("_"), pair.value))
    return fields


def _in_plain_form(line: str) -> str:
    """The line with each value right after its name."""
    if "iteration" in line and _MEGATRON.search(line):
        heading = _MEGATRON_HEADING.search(line)
        line = _MEGATRON_NAME.sub(lambda name: name[1].replace(" ", "_"), line)
        return f"[{heading[2] or heading[1]}] {line}" if heading else line
    line = _REACHED.sub(r"': \1", line)
    return _COUNTER_FIRST.sub(r":\2 \1", line)


def _pair(match: re.Match[str], headings: list[re.Match[str]]) -> _Pair:
    name = match["name"].rstrip(".-")
    before = "" if names.is_epoch(name) else match["before"] or ""
    splits = [heading[1] for heading in headings if heading.end() <= match.start("name")]
    return _Pair(
        name=before.replace(" ", "_") + name,
        split=splits[-1] if splits else "",
        value=match["value"].replace(",", ""),
        summary=(match["summary"] or "").strip(),
        has_sign=bool(match["sign"]),
        is_fraction=bool(match["of"]),
    )


def _is_result(pair: _Pair, has_counter: bool) -> bool:
    if pair.is_fraction or not names.is_result(pair.name):
        return False
    if not pair.value.lstrip("+-").isdecimal():
        return True
    # "error: 404" and "precision=16" are not results.
    return pair.has_sign and (
        names.is_loss(pair.name) or (has_counter and "error" not in pair.name)
    )


def _is_recorded_beside_a_result(pair: _Pair, has_counter: bool, has_epoch: bool) -> bool:
    if names.is_step(pair.name):
        # In "epoch 2/5, step 100/600", the step starts again with each epoch.
        return not (has_epoch and pair.is_fraction)
    if names.is_epoch(pair.name):
        return True
    if pair.is_fraction or names.is_result(pair.name):
        return False
    is_measured = has_counter and pair.has_sign and not names.is_setting(pair.name)
    return is_measured or names.is_companion(pair.name)


def _are_settings(
    line: str, pairs: list[_Pair], results: list[_Pair], neighbours: Sequence[str]
) -> bool:
    """Whether what look like results, such as `iou=0.7`, are outnumbered by settings."""
    settings = len(_WORD_VALUE.findall(line)) + sum(names.is_setting(p.name) for p in pairs)
    has_counter = any(names.is_step(pair.name) or names.is_epoch(pair.name) for pair in pairs)
    if not all(names.may_be_setting(pair.name) for pair in results):
        return not has_counter and settings > 4 * len(results)
    if _SETTINGS_HEADING.search(line):
        return True
    if has_counter:
        return settings > 2 * len(results)
    if len(pairs) == 1 and _ONE_SETTING.fullmatch(line):  # perhaps of a list, one to a line
        return sum(map(_is_a_setting, neighbours)) > 1
    return settings > 0 and settings + sum(names.is_companion(p.name) for p in pairs) > len(results)


def _is_a_setting(line: str) -> bool:
    if (found := _ONE_SETTING.fullmatch(line)) is None:
        return False
    return names.is_setting(found[1]) or names.is_companion(found[1]) or found[2][:1].isalpha()


def _in_split(pair: _Pair) -> str:
    """Its name, which says so if it was measured on a validation or test set."""
    has_split = names.is_held_out(pair.name) or "train" in pair.name
    needs_prefix = names.is_held_out(pair.split) and not has_split
    return f"{pair.split}_{pair.name}" if needs_prefix else pair.name


def _result_name(pair: _Pair, printed: set[str]) -> str:
    """An average is the metric itself, unless the script prints that too."""
    name = _in_split(pair)
    if not pair.summary or (pair.summary in names.AVERAGES and name not in printed):
        return name
    return f"{pair.summary}_{name}"

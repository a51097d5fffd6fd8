"""The labels of a classifier, each row's number among them, and the scores by label."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from hfgpt2.errors import UserError
from hfgpt2.tasks.classification.records import Record
from hfgpt2.tasks.losses import finite_loss

logger = logging.getLogger(__name__)

MOST_LABELS = 2000  # evaluation counts every pair of them
_LISTED = 10
_MISSING = ("NaN", "<NA>", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!")
_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,18})(?:[.,]0+)?", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,]000)+", re.ASCII)

# The count of rows by true label and then by predicted label. Zeros are left out.
Confusion = dict[str, dict[str, int]]


class LabelScores(NamedTuple):
    precision: float
    recall: float
    f1: float


def label_of(record: Record) -> str:
    """On one line, and 1 where a spreadsheet has written 1.0. But 1,000 may be a thousand."""
    label = " ".join((record.label or "").split())
    if not label:
        raise UserError(f"{record.place}: the label is empty. Give one, or remove the row.")
    if label in _MISSING:
        raise UserError(f"{record.place}: {label} is a missing label. Give one, or remove the row.")
    number = _WHOLE_NUMBER.fullmatch(label)
    return number[1] if number and not _THOUSANDS.fullmatch(label) else label


def _labels_of(records: Sequence[Record]) -> list[str]:
    """Where all labels have three decimals, as 0.500 and 1.000 do, none is a thousand."""
    written = {(record.label or "").strip() for record in records} - {"0"}
    mark = "," if any(re.match(r"[-+]?0,", label) for label in written) else "."
    labels = list(map(label_of, records))
    if all(re.fullmatch(rf"[-+]?\d+[{mark}]\d\d\d", label) for label in written):
        return [label.removesuffix(f"{mark}000") for label in labels]
    return labels


def find_labels(records: Sequence[Record], known: Sequence[str] = ()) -> list[str]:
    """Sorted, numbers by value. A classifier keeps its `known` labels if they include these."""
    own = _labels_of(records)
    counts = Counter(own)
    places = {label: row.place for label, row in zip(own[::-1], records[::-1], strict=True)}
    spellings: dict[str, str] = {}
    for label in counts:
        if (earlier := spellings.setdefault(_loosely(label), label)) != label:
            raise UserError(
                f"{places[label]}: the label {label[:40]!r} is nearly the same as "
                f"{earlier[:40]!r} ({places[earlier]}). Spell them alike, or rename one."
            )
    if spellings.keys() <= set(map(_loosely, known)):
        return list(known)
    labels = sorted(counts, key=_numbers_first)
    if len(labels) > min(MOST_LABELS, max(len(records) * 0.9, 20)):
        raise UserError(
            f"--train_file: its {len(records):,} rows have {len(labels):,} different labels "
            f"({listed(labels)}). A classifier takes at most {MOST_LABELS:,}, with several rows "
            "each. Check --label_column."
        )
    numbered = sum(count for label, count in counts.items() if _WHOLE_NUMBER.fullmatch(label))
    words = [label for label in labels if not _WHOLE_NUMBER.fullmatch(label)]
    strays = words if numbered > len(records) / 2 else []
    if strays := strays or [label for label in labels if counts[label] == 1]:
        logger.warning(
            "%s: check the label here. These are rare or unlike the others, and are learned all "
            "the same: %s.",
            *(places[strays[0]], listed(strays)),
        )
    if known:
        logger.warning("the model's labels (%s) give way to those of the data.", listed(known))
    return labels


def label_ids(records: Sequence[Record], labels: Sequence[str]) -> list[int]:
    exact = {label: at for at, label in enumerate(labels)}
    loose = {_loosely(label): at for label, at in exact.items()}
    ids = []
    for record, label in zip(records, _labels_of(records), strict=True):
        if (found := exact.get(label_of(record), loose.get(_loosely(label)))) is None:
            raise UserError(
                f"{record.place}: the label {label[:40]!r} was not seen in training, where the "
                f"labels are {listed(labels)}. Correct it, or remove the row."
            )
        ids.append(found)
    return ids


def label_metrics(total: float, cells: Sequence[float], labels: Sequence[str]) -> dict[str, Any]:
    size, rows = len(labels), sum(cells)
    confusion = {
        truth: {
            guess: int(count)
            for guess, count in zip(labels, cells[at * size : (at + 1) * size], strict=True)
            if count
        }
        for at, truth in enumerate(labels)
    }
    scores = label_scores(confusion).values()
    return {
        "eval_loss": finite_loss(total / rows),
        "eval_accuracy": sum(cells[:: size + 1]) / rows,
        "eval_f1": sum(score.f1 for score in scores) / len(scores),
        "eval_confusion_matrix": confusion,
    }


def label_scores(confusion: Confusion) -> dict[str, LabelScores]:
    """Of each label that is true of some row, or predicted for one."""
    predicted: Counter[str] = Counter()
    for row in confusion.values():
        predicted.update(row)
    scores = {}
    for label, row in confusion.items():
        right, true, guessed = row.get(label, 0), sum(row.values()), predicted[label]
        if true or guessed:
            shares = right / max(guessed, 1), right / max(true, 1), 2 * right / (true + guessed)
            scores[label] = LabelScores(*shares)
    return scores


def listed(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - _LISTED:,} more" if len(labels) > _LISTED else ""
    return ", ".join(repr(label[:40]) for label in labels[:_LISTED]) + more


def _loosely(label: str) -> str:
    if _THOUSANDS.fullmatch(label):
        return re.sub("[.,]", "", label)
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def _numbers_first(label: str) -> tuple[bool, int, str]:
    number = _WHOLE_NUMBER.fullmatch(_loosely(label) if _THOUSANDS.fullmatch(label) else label)
    return not number, int(number[1]) if number else 0, label.casefold()

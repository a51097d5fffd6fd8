"""Score generated answers against their references."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from hfgpt2.errors import RunError, UserError
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.sources.suggestions import suggestion

if TYPE_CHECKING:
    from evaluate import EvaluationModule

References = Sequence[Sequence[str]]  # one or several for each answer
Figures = dict[str, object]
Metric = Callable[[Sequence[str], References], Figures]

_TRIAL_ROWS = 2


def exact_match(answers: Sequence[str], references: References) -> Figures:
    pairs = zip(answers, references, strict=True)
    return {"exact_match": fmean(answer in own for answer, own in pairs)}


def bleu(answers: Sequence[str], references: References) -> Figures:
    from sacrebleu.metrics import BLEU

    letters = [each for own in references for each in own[0] if each.isalpha()]
    # The usual tokenizer would take a whole Chinese sentence for one word.
    is_unspaced = sum(map(_is_a_word, letters)) > len(letters) / 2
    metric = BLEU(tokenize="zh" if is_unspaced else "13a", force=True)
    most = max(map(len, references))
    streams = [[own[n] if n < len(own) else None for own in references] for n in range(most)]
    score = metric.corpus_score(answers, streams).score  # type: ignore[arg-type]
    return {"bleu": score, "bleu_signature": str(metric.get_signature())}


def rouge(answers: Sequence[str], references: References) -> Figures:
    """The mean F-measure against each answer's best reference. Google's rouge-score gives the
    same on ASCII text, but drops every other letter."""
    pairs = [
        (_words(answer), list(map(_words, own)))
        for answer, own in zip(answers, references, strict=True)
    ]
    measures: dict[str, Callable[[list[str], list[str]], float]] = {
        "rouge1": partial(_overlap, 1),
        "rouge2": partial(_overlap, 2),
        "rougeL": _in_order,
    }
    return {
        name: fmean(max(measure(answer, each) for each in own) for answer, own in pairs)
        for name, measure in measures.items()
    }


def _is_a_word(letter: str) -> bool:
    return unicodedata.name(letter, "").startswith(("CJK", "HIRAGANA", "KATAKANA"))


def _words(text: str) -> list[str]:
    spaced = (
        " "
        if unicodedata.category(each)[0] not in "LMN"
        else f" {each} "
        if _is_a_word(each)
        else each
        for each in unicodedata.normalize("NFC", text).lower()
    )
    return "".join(spaced).split()


def _overlap(size: int, answer: list[str], reference: list[str]) -> float:
    first, second = (
        Counter(tuple(words[at : at + size]) for at in range(len(words) - size + 1))
        for words in (answer, reference)
    )
    return 2 * (first & second).total() / max(first.total() + second.total(), 1)


def _in_order(answer: list[str], reference: list[str]) -> float:
    """By the longest common subsequence."""
    longest, words = np.zeros(len(reference) + 1, int), np.array(reference, object)
    for word in answer:
        longest[1:] = np.maximum.accumulate(np.maximum(longest[1:], longest[:-1] + (words == word)))
    return 2 * int(longest[-1]) / max(len(answer) + len(reference), 1)


_BUILT_IN: dict[str, Metric] = {"exact_match": exact_match, "bleu": bleu, "rouge": rouge}


class Metrics:
    """Those that `--metric` names. Each is loaded and tried before any answer is generated."""

    def __init__(
        self, names: Sequence[str], references: References, *, trust_remote_code: bool
    ) -> None:
        self._references = [[text.strip() for text in own] for own in references]
        self._metrics = {
            name: _BUILT_IN.get(name.lower())
            or _from_evaluate(name, self._references, trust_remote_code)
            for name in names
        }

    def figures(self, answers: Sequence[str]) -> Figures:
        """White space around an answer does not count."""
        answers, figures = [answer.strip() for answer in answers], Figures()
        for name, metric in self._metrics.items():
            own = metric(answers, self._references)
            prefix = "" if name.lower() in _BUILT_IN else f"{_short(name)}_"
            figures |= {prefix + key: value for key, value in own.items()}
        return figures


def _short(name: str) -> str:
    return user_path(name).absolute().name.removesuffix(".py")


def _from_evaluate(name: str, references: References, trust_remote_code: bool) -> Metric:
    module = _loaded(name, trust_remote_code)
    forms = module.features if isinstance(module.features, list) else [module.features]
    kinds = [form["references"] for form in forms if "references" in form]
    takes_lists = any(hasattr(kind, "feature") for kind in kinds)
    if kinds and not takes_lists and any(len(own) > 1 for own in references):
        raise UserError(
            f"--metric {name}: it takes one reference for each prompt, and some have several. "
            "Keep one, or name another metric."
        )

    def compute(answers: Sequence[str], own: References, failure: type[RunError]) -> Figures:
        given = [list(each) if takes_lists else each[0] for each in own]
        try:
            figures = module.compute(predictions=list(answers), references=given)
        except Exception as error:  # The metric's own code may raise anything.
            raise failure(
                f"--metric {name}: it fails on these answers and references "
                f"({type(error).__name__}: {error!s:.300}). Name a metric that compares texts."
            ) from error
        figures = figures if isinstance(figures, Mapping) else {"score": figures}
        return {str(key): _plain(value) for key, value in figures.items()}

    fullest = sorted(references, key=len)  # some want as many references for each answer
    tried = [*fullest[: _TRIAL_ROWS - 1], fullest[-1]]
    compute([own[0] for own in tried], tried, UserError)
    return partial(compute, failure=RunError)


def _loaded(name: str, trust_remote_code: bool) -> "EvaluationModule":
    import evaluate  # slow to import

    path = user_path(name)
    if "/" in name and not (path.exists() or name.startswith(("/", ".", "~")) or trust_remote_code):
        raise UserError(
            f"--metric {name}: there is no such folder, and a metric from a Hub user is their "
            "code. Correct the path, or add --trust_remote_code to run that."
        )
    try:
        return evaluate.load(str(path.absolute()) if path.exists() else name, keep_in_memory=True)
    except Exception as error:  # Importing the metric's code may raise anything.
        raise UserError(
            f"--metric {name}: evaluate cannot load it ({error!s:.400})."
            f"{suggestion(name.lower(), _BUILT_IN)} {', '.join(_BUILT_IN)} need no download. A "
            "folder NAME must hold NAME.py."
        ) from error


def _plain(value: object) -> object:
    """As JSON can hold it."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | int | float | None) else str(value)

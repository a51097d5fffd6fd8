"""What `hfgpt2 eval` prints. Documents go out as they are scored, so that none is kept."""

import json
from textwrap import shorten
from typing import Any, TextIO

from hfgpt2.wording import counted

_FORMATS = {"loss": ".4f", "perplexity": ".2f", "bits_per_byte": ".4f", "accuracy": ".2%"}
_COLUMNS = ("document", "tokens", *_FORMATS)
_METRIC_FORMATS = {"bleu": ".2f"} | dict.fromkeys(
    ["exact_match", "rouge1", "rouge2", "rougeL"], ".2%"
)
_LABEL_WIDTH = 14


class ScoreReport:
    def __init__(self, *, as_json: bool, documents_file: TextIO | None) -> None:
        self._as_json, self._file = as_json, documents_file
        self._has_listed = False

    def document(self, row: dict[str, Any]) -> None:
        if self._file:
            print(json.dumps(row), file=self._file)
            return
        if self._as_json:
            before = "," if self._has_listed else '{\n  "per_document": ['
            print(f"{before}\n    {json.dumps(row)}", end="")
        else:
            texts = {name: row[name] or "" for name in ("text", "answer", "id") if name in row}
            if not self._has_listed:
                print(*_COLUMNS, *texts, sep="\t")
            figures = (_shown(name, row[name]) for name in _COLUMNS)
            print(*figures, *map(_in_one_cell, texts.values()), sep="\t")
        self._has_listed = True

    def totals(self, results: dict[str, Any]) -> None:
        if self._as_json:
            text = json.dumps(results, indent=2)
            print("\n  ]," + text.removeprefix("{") if self._has_listed else text)
            return
        rows = {name.replace("_", " "): _shown(name, results[name]) for name in _FORMATS}
        rows["tokens"] = f"{results['tokens']:,}"
        if "words" in results:
            rows["words"] = f"{results['words']:,}"
        rows["method"] = f"{results['method']}; {results['precision']}"
        rows |= _answer_rows(results) if "metrics" in results else {}
        rows["speed"] = f"{results['tokens_per_second']:,.0f} scored tokens/s"
        rows["peak memory"] = f"{results['peak_memory_bytes'] / 2**30:.2f} GiB"
        if self._has_listed:
            print()
        print(*(f"{label:{_LABEL_WIDTH}} {text}" for label, text in rows.items() if text), sep="\n")


def _answer_rows(results: dict[str, Any]) -> dict[str, str]:
    rows = {}
    for name, value in results["metrics"].items():
        form = _METRIC_FORMATS.get(name, ".6g" if isinstance(value, float) else "")
        rows[name.replace("_", " ")] = shorten(format(value, form), 100, placeholder=" ...")
    counts = f"{results['answers']:,}, against {counted(results['references'], 'reference')}"
    return rows | {"answers": f"{counts}; {results['decoding']}"}


def _in_one_cell(text: str) -> str:
    """It may hold tabs, line breaks and terminal control codes."""
    return "".join(each if each.isprintable() else " " for each in text)


def _shown(name: str, value: float | None) -> str:
    return "" if value is None else format(value, _FORMATS.get(name, "d"))

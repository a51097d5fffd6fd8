"""Which column holds the text: by its name, or by a path through objects and lists."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from hfgpt2.data.read.text_files import Tally
from hfgpt2.errors import UserError

SAMPLE_ROWS = 50
_LISTED = 30
_NUMBER_OR_DATE = re.compile(r"[-+]?[\d.,][-+\d.,:/% eETZ]*")
_NAMES_NO_TEXT = re.compile(r"(.*_)?(id|idx|uid|uuid|guid)|labels?")


class NoTextColumn(UserError):
    def __init__(self, message: str, sole: str | None = None) -> None:
        super().__init__(message)
        self.sole = sole  # the only column with text at the top level, if there is one


def matching(columns: Sequence[str], wanted: str | None) -> list[int]:
    if not wanted:  # UER-py's text_a is the text, unless it is one of a pair
        is_pair = matching(columns, "text_b")
        return matching(columns, "text") or ([] if is_pair else matching(columns, "text_a"))
    exact = [index for index, name in enumerate(columns) if name == wanted]
    return exact or [i for i, name in enumerate(columns) if _folded(name) == _folded(wanted)]


def _folded(column: str) -> str:
    return column.strip().casefold().replace(" ", "_").replace("-", "_")


def is_prose(cell: object) -> bool:
    text = cell.strip() if isinstance(cell, str) else ""
    return bool(text) and not _NUMBER_OR_DATE.fullmatch(text)


def is_blank(cell: object) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell in (None, [], {})


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:80]) for name in islice(names, _LISTED))


def choose_column(
    name: str,
    columns: Sequence[str],
    with_prose: Sequence[int],
    wanted: str | None,
    tally: Tally,
    nested: Sequence[str] = (),
) -> int:
    """The column that is asked for, else the one named text, else the only place with any text.
    `nested` has the paths of the text that lies deeper."""
    found = matching(columns, wanted)
    if len(found) == 1:
        return found[0]
    sole = columns[with_prose[0]] if len(with_prose) == 1 and not (found or wanted) else None
    has_ids = bool(matching(columns, "input_ids"))
    if sole is not None and not (nested or has_ids or _names_no_text(sole)):
        tally.columns[sole] += 1
        return with_prose[0]
    cause = "several columns are" if found else "no column is"
    deeper = f" Its rows hold nested text or bytes at {listed(nested)}." if nested else ""
    raise NoTextColumn(
        f"{name}: {cause} named {wanted or 'text'!r}. Its columns are {listed(columns)}.{deeper} "
        f"Pick one with --text_column{', or save the ids with numpy.save' * has_ids}.",
        sole,
    )


def _names_no_text(column: str) -> bool:
    return bool(_NAMES_NO_TEXT.fullmatch(_folded(re.sub("(?<=[a-z])(?=[A-Z])", "_", column))))


def refuse_other_text(place: str, column: str, text: object, others: Mapping[str, object]) -> None:
    """For a `column` that was taken because the `others` were blank in the first rows."""
    for path, other in _texts(others, ""):
        if matching([path], None) or len(other) > len(text if isinstance(text, str) else ""):
            raise UserError(
                f"{place}: it has text in {path[:80]!r}, while the first rows have some only in "
                f"{column[:80]!r}. Pick one with --text_column."
            )


def nested_paths(rows: Iterable[Mapping[str, object]]) -> list[str]:
    """Where these rows hold text inside an object or a list, or bytes, which may be text."""
    deep = ({key: v for key, v in row.items() if not isinstance(v, str)} for row in rows)
    return list(dict.fromkeys(path for row in deep for path, _ in _texts(row, "")))


def _texts(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _texts(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, path)
    elif isinstance(value, str) and is_prose(value):
        yield path, value
    elif isinstance(value, bytes):
        yield path, value.decode(errors="replace")


def steps_of(path: str) -> list[str]:
    """a.b, a[].b and a[*].b go through every element of a list; a.0.b and a[0].b take one."""
    steps = re.sub(r"\[(-?\d+|\*?)\]", r".\1", path).split(".")
    return [step for step in steps if step not in ("", "*", "$")]


def values_at(value: object, steps: Sequence[str]) -> list[object]:
    if isinstance(value, list):
        if not (steps and re.fullmatch(r"-?\d{1,9}", steps[0])):
            return [found for item in value for found in values_at(item, steps)]
        at = int(steps[0])
        return values_at(value[at], steps[1:]) if -len(value) <= at < len(value) else []
    # In one chat, a message's content may be a string, or a list of parts that each have a text.
    if not steps or (isinstance(value, str) and list(steps) == ["text"]):
        return [value]
    if isinstance(value, dict):
        for count in range(1, len(steps) + 1):  # a key may have dots in it
            key = ".".join(steps[:count])
            if key in value:
                return values_at(value[key], steps[count:])
            if found := matching(list(map(str, value)), key):
                return values_at(list(value.values())[found[0]], steps[count:])
    return []


def joined_text(values: Sequence[object], path: str, place: str) -> str:
    """What a path leads to in one row, each text on a line of its own."""
    for value in values:
        if not isinstance(value, str | None):
            raise no_text_at(value, path, place)
    return "\n".join(value for value in values if isinstance(value, str) and value)


def no_text_at(value: object, path: str, place: str) -> UserError:
    paths = list(filter(None, nested_paths([{path: value}])))
    return UserError(
        f"{place}: found {json.dumps(value, default=str)[:40]} in place of text. Make it a string, "
        f"or pick {f'one of {listed(paths)}' if paths else 'another column'} with --text_column."
    )

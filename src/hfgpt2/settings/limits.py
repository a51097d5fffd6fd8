"""How large and how deep an input may be. Each limit lies well above what real files need."""

from hfgpt2.errors import UserError

MOST_LEVELS = 200
MOST_SETTINGS_BYTES = 1 << 20  # a recipe or a ZeRO JSON
MOST_ROW_CHARACTERS = 1 << 28


def too_deep(place: str) -> UserError:
    return UserError(f"{place}: it is nested more than {MOST_LEVELS} levels deep. Flatten it.")


def check_nesting(value: object, place: str) -> None:
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    raise too_deep(place)


def check_settings_size(size: int, place: str) -> None:
    if size > MOST_SETTINGS_BYTES:
        raise UserError(
            f"{place}: it holds more than {MOST_SETTINGS_BYTES >> 20} MiB, which is too much for "
            "settings. Check that this is the right file, and name many data files by a glob."
        )


def too_long(place: str) -> UserError:
    return UserError(
        f"{place}: one row has more than {MOST_ROW_CHARACTERS:,} characters. Look for a quotation "
        "mark that is left open, or split the row. A .txt file to train on has no such limit."
    )


def check_row_size(characters: int, place: str) -> None:
    if characters > MOST_ROW_CHARACTERS:
        raise too_long(place)

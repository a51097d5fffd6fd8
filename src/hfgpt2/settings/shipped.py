"""Find a ZeRO JSON or a recipe by its path or by its short name."""

from pathlib import Path

from hfgpt2.errors import UserError
from hfgpt2.settings.limits import MOST_SETTINGS_BYTES
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.sources.suggestions import suggestion

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folders inside the package; a checkout has them at its top.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]
_PATTERNS = {
    "deepspeed": "ds_configs/*.json",
    "recipe": "recipes/*.yaml",
    "config_name": "model_configs/*.json",
    "chat_template": "chat_templates/*.jinja",
}


def shipped(flag: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted(_ROOT.glob(_PATTERNS[flag]))}


def read_named_file(flag: str, name: str) -> bytes:
    path, known = user_path(name), shipped(flag)
    if name in known and not path.is_file():
        path = known[name]
    try:
        with path.open("rb") as file:
            return file.read(MOST_SETTINGS_BYTES + 1)  # enough to refuse it
    except OSError as error:
        raise UserError(
            f"--{flag} {name}: {error.strerror}.{suggestion(path.stem, known)} "
            f"Give a file's path, or one of {', '.join(known)}."
        ) from None

"""Refuse to write a model where it would destroy something."""

from pathlib import Path

from hfgpt2.errors import UserError
from hfgpt2.settings.paths import require_utf8
from hfgpt2.storage import atomic


def check_destination(output: Path, source: Path, *, overwrite: bool) -> None:
    require_utf8("--output_dir", output)
    if not output.exists():
        return
    if not output.is_dir():
        raise UserError(f"--output_dir {output}: this is a file. Name a folder.")
    # Writing in place would destroy the only float32 copy, or what a run needs to resume.
    if output.resolve() == source.resolve() or (output / "run.json").exists():
        raise UserError(
            f"--output_dir {output}: it holds the original, or another run. Name a new folder."
        )
    # A killed command leaves only a hidden folder, which the next one clears.
    if not overwrite and not all(map(atomic.is_leftover, output.iterdir())):
        raise UserError(
            f"--output_dir {output}: it is not empty. Name a new folder, or add "
            "--overwrite_output_dir to replace the model in it and the files that go with it, "
            "such as README.md or Modelfile."
        )

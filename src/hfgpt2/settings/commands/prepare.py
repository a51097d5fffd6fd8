"""Where `hfgpt2 prepare` writes."""

from dataclasses import dataclass

from hfgpt2.settings.fields import flag


@dataclass(frozen=True)
class OutputSettings:
    """Output"""

    output_dir: str | None = flag(None, "the folder for the token files")
    overwrite_output_dir: bool = flag(False, "replace token files that were made from other data")
    json: bool = flag(False, "print the counts as JSON")

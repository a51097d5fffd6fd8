"""`hfgpt2 shrink`: a smaller model from some of a large one's layers."""

from pathlib import Path

from hfgpt2.parallel.launcher import place
from hfgpt2.publishing.destination import check_destination
from hfgpt2.settings.commands import usages
from hfgpt2.settings.commands.shrink import ShrinkSettings
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.sources.flags import build_section


def main(argv: list[str]) -> None:
    settings = build_section(ShrinkSettings, usages.shrink().read(argv))
    if place().rank > 0:
        return  # Under a launcher, one process does it all.
    output = user_path(settings.output_dir)
    source = Path(str(settings.source.base_model))
    check_destination(output, source, overwrite=settings.overwrite_output_dir)

    from hfgpt2.publishing.shrink import shrink_model

    print(f"Wrote {output}: {shrink_model(settings, output)}.")

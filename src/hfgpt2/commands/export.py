"""`hfgpt2 export`: any checkpoint to a plain model folder, or to the Hub."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from hfgpt2.errors import UserError
from hfgpt2.parallel.launcher import place
from hfgpt2.publishing.destination import check_destination
from hfgpt2.settings.commands import usages
from hfgpt2.settings.commands.export import ExportSettings
from hfgpt2.settings.hub import HubSettings, HubTarget
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.sources.flags import build_section

if TYPE_CHECKING:
    from hfgpt2.storage.stored import StoredModel


def main(argv: list[str]) -> None:
    given = usages.export().read(argv)
    if model := given.get("model_name_or_path"):
        if "checkpoint" in given:
            raise UserError("--model_name_or_path: the model is named twice. Leave one out.")
        given["checkpoint"] = model
    settings, target = build_section(ExportSettings, given), build_section(HubTarget, given)
    if place().rank > 0:
        return  # Under a launcher, one process does it all.
    source = user_path(settings.checkpoint)
    output = user_path(settings.output_dir) if settings.output_dir else None
    if output:
        check_destination(output, source, overwrite=settings.overwrite_output_dir)
    elif not target.push_to_hub:
        raise UserError("--output_dir: it is missing. Give it, or --push_to_hub, or both.")

    from hfgpt2.publishing.hub import Hub
    from hfgpt2.storage.stored import find_model

    stored = find_model(source)
    if not output:
        _check_pushable(stored, settings)
    hub = None
    if target.push_to_hub:
        hub = Hub(HubSettings(**asdict(target)), output or _run_folder(source))
        hub.check_access()

    if output and settings.output_format == "gguf":
        from hfgpt2.publishing.gguf.export import export_gguf

        written = export_gguf(stored, output, settings)
        print(f"Exported {stored.folder} to {written.file}")
        if hub:
            print(f"Pushed to {written.push(hub)}")
        print(written.next_steps())
        return
    if output and stored.is_adapter:
        from hfgpt2.publishing.merge import export_merged

        base = export_merged(stored, output, settings)
        print(f"Merged {stored.folder} and {base} into {output}")
    elif output:
        from hfgpt2.publishing.export import export_model

        export_model(stored, output, settings)
        print(f"Exported {stored.folder} to {output}")
    if hub:
        print(f"Pushed to {hub.push_model(output or stored.folder)}")


def _check_pushable(stored: "StoredModel", settings: ExportSettings) -> None:
    """Without --output_dir the folder's own files are pushed, so they must be a whole model."""
    has_config = stored.is_adapter or (stored.folder / "config.json").exists()
    is_whole = has_config and any(stored.folder.glob("tokenizer*"))
    is_changed = settings.dtype != "auto" or settings.config_name or settings.tokenizer_name
    if stored.zero_tag or is_changed or not is_whole:
        raise UserError(
            f"{stored.folder}: it must be converted before it is pushed. Add --output_dir DIR."
        )
    stored.check_readable()


def _run_folder(source: Path) -> Path:
    source = source.resolve()
    return source.parent if re.fullmatch(r"checkpoint-\d+", source.name) else source

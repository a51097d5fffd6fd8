"""The command that trains a finished run's model further, as a new run."""

from itertools import count

from hfgpt2.parallel.launcher import place
from hfgpt2.planning import flags
from hfgpt2.planning.cluster import this_cluster
from hfgpt2.settings.resolve import Settings, with_changes
from hfgpt2.settings.sources.command_line import words_for

# What these made or chose is in the finished model's folder.
_FOR_THE_FIRST_RUN = (
    *("model_type", "model_revision", "config_name", "config_overrides"),
    *("tokenizer_name", "train_tokenizer"),
)


def sequel_command(settings: Settings) -> str:
    """This command, but from the model in its output folder, and into a folder beside that."""
    folder = settings.output_dir
    named = folder.resolve() if folder.name in ("", "..") else folder
    beside = (named.with_name(f"{named.name}-{number}") for number in count(2))
    changes = {
        "model_name_or_path": folder,
        "output_dir": next(each for each in beside if not each.exists()),
    }
    dropped = [name for name in _FOR_THE_FIRST_RUN if name in settings.origins]
    given = with_changes(settings, changes, "flag", without=dropped).given
    cluster = this_cluster(settings.device_type, place().local_size, place().world_size)
    return flags.command(words_for({**changes, **given}), [], (), cluster)

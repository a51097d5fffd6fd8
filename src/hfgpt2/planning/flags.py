"""Turn a plan back into flags, a ZeRO JSON and a command."""

import json
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from hfgpt2.planning.cluster import Cluster
from hfgpt2.planning.search import SHARDINGS, shipped_json
from hfgpt2.planning.setup import Setup
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.shipped import read_named_file
from hfgpt2.settings.sources.precedence import SECRETS
from hfgpt2.settings.sources.spellings import ALIASES
from hfgpt2.settings.train_flags import name_first_word

_SPELLINGS = ALIASES | {
    "gradient_checkpointing": "checkpointing",
    "activation_checkpointing": "checkpointing",
    "use_auth_token": "token",
}


def zero_json(settings: Settings, chosen: Setup) -> dict[str, Any]:
    """The user's own JSON, whose optimizer, schedule and precision are part of the maths, with
    the plan's sharding and batch."""
    name = settings.run.deepspeed or "{}"
    own = json.loads(name if name.lstrip().startswith("{") else read_named_file("deepspeed", name))
    document = {key: value for key, value in own.items() if key != "train_batch_size"}
    block = own.get("hfgpt2", {}) | {"checkpointing": chosen.checkpointing}
    return document | {
        "hfgpt2": block,
        "zero_optimization": chosen.sharding,
        "train_micro_batch_size_per_gpu": chosen.micro_batch,
        "gradient_accumulation_steps": chosen.accumulation,
    }


def changed_flags(
    settings: Settings, given: Setup, chosen: Setup, json_file: str | None = None
) -> list[str]:
    """What to add to the command line that gave these settings."""
    return words_of(changed_values(settings, given, chosen, json_file))


def words_of(values: Mapping[str, object]) -> list[str]:
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]


def changed_values(
    settings: Settings, given: Setup, chosen: Setup, json_file: str | None = None
) -> dict[str, object]:
    values: dict[str, object] = {}
    if json_file or chosen.sharding != given.sharding:
        values = {"deepspeed": json_file} if json_file else _sharding_flags(settings, chosen)
    has_other_json = bool(values)
    if has_other_json or chosen.checkpointing != given.checkpointing:
        values["checkpointing"] = chosen.checkpointing
    if has_other_json or chosen.micro_batch != given.micro_batch:
        values["per_device_train_batch_size"] = chosen.micro_batch
        values["gradient_accumulation_steps"] = chosen.accumulation
    if chosen.own_eval_batch != given.own_eval_batch:
        values["per_device_eval_batch_size"] = chosen.micro_batch
    if settings.run.nvme_path and chosen.sharding != given.sharding:
        values["nvme_path"] = ""
    names = {Path(name or "").stem for name in (settings.run.deepspeed, json_file)}
    if has_other_json and "baseline" in names and not settings.run.output_dir:
        values["output_dir"] = settings.output_dir  # the default goes by the JSON's name
    return values


def _sharding_flags(settings: Settings, chosen: Setup) -> dict[str, object]:
    """A shipped JSON by its name, where that changes nothing else."""
    names = (n for n in SHARDINGS if shipped_json(n)["zero_optimization"] == chosen.sharding)
    name, own = next(names, None), settings.run.deepspeed
    if name and own in SHARDINGS:
        return {"deepspeed": name}
    if name and own is None:
        is_set = "precision" in settings.origins  # or else the shipped JSON would make it auto
        return {"deepspeed": name} | ({} if is_set else {"precision": settings.precision})
    # With its spaces: DeepSpeed's runner quotes only words that have some for a remote shell.
    return {"deepspeed": json.dumps(zero_json(settings, chosen))}


def with_flags(argv: list[str], added: list[str], dropped: Collection[str] = ()) -> list[str]:
    """The command line with these flags in place of any spelling of them: two spellings that
    disagree would be refused."""
    unwanted = {*dropped, *(word.removeprefix("--") for word in added[::2])}
    kept, keeping = [], True
    for word in name_first_word(argv):
        if word.startswith("--"):
            name = word[2:].partition("=")[0].replace("-", "_")
            names = (name, name.removeprefix("no_"))
            keeping = unwanted.isdisjoint(_SPELLINGS.get(each, each) for each in names)
        if keeping:
            kept.append(word)
    return [*kept, *added]


def command(argv: list[str], added: list[str], dropped: Collection[str], cluster: Cluster) -> str:
    """Without tokens, which are not to be printed."""
    words = with_flags(argv, added, {*dropped, *SECRETS, "auto_fit", "json"})
    launcher = ["deepspeed", "--num_gpus", str(cluster.per_node), "--module", "hfgpt2"]
    if cluster.nodes > 1:
        launcher[1:1] = ["--hostfile", "hostfile", "--num_nodes", str(cluster.nodes)]
    return shlex.join([*(launcher if cluster.devices > 1 else ["hfgpt2"]), "train", *words])

"""Where and when a model is uploaded."""

from dataclasses import dataclass, field
from typing import Literal

from hfgpt2.settings.fields import flag


@dataclass(frozen=True)
class HubTarget:
    """Hub"""

    push_to_hub: bool = flag(False, "upload the model and its card to the Hugging Face Hub")
    hub_model_id: str | None = flag(
        None, "the Hub repository, such as user/model; by default the output folder's name"
    )
    hub_private_repo: bool = flag(True, "make a new repository private")
    hub_revision: str | None = flag(None, "the branch to push to")
    hub_token: str | None = field(
        default=None,
        repr=False,
        metadata={"help": "a Hub token that may write; by default your login"},
    )


@dataclass(frozen=True)
class HubSettings(HubTarget):
    """Hub"""

    hub_strategy: Literal["end", "every_save", "checkpoint", "all_checkpoints"] = flag(
        "end",
        "what to upload at each checkpoint: nothing (end), the model (every_save), the newest "
        "checkpoint (checkpoint) or all of them (all_checkpoints); another machine can resume "
        "from an uploaded checkpoint",
    )

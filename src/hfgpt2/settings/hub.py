"""Where and when a model is uploaded."""

from dataclasses import dataclass, field
from typing import Literal

from hfgpt2.settings.fields import flag


@dataclass(frozen=True)
class HubTarget:
    """Hub"""

    push_to_hub: bool = flag(False, "upload the model and its card")
    hub_model_id: str | None = flag(None, "the repo; by default, the output folder's name")
    hub_private_repo: bool = flag(True, "make a new repo private")
    hub_revision: str | None = flag(None, "the branch to push to")
    hub_token: str | None = field(
        default=None, repr=False, metadata={"help": "a write token; by default, your login"}
    )


@dataclass(frozen=True)
class HubSettings(HubTarget):
    """Hub"""

    hub_strategy: Literal["end", "every_save", "checkpoint", "all_checkpoints"] = flag(
        "end", "checkpoint also uploads each checkpoint, so that a fresh machine can resume"
    )

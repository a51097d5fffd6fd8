"""What `hfgpt2 doctor` checks."""

from dataclasses import dataclass

from hfgpt2.errors import UserError
from hfgpt2.settings.fields import flag

_MOST_SECONDS = 86_400


@dataclass(frozen=True)
class DoctorSettings:
    """Doctor"""

    output_dir: str = flag(".", "the folder that your runs will write to, whose disk is checked")
    build_ops: tuple[str, ...] = flag(
        (),
        "compile these DeepSpeed ops, such as cpu_adam, or all of them with all; each takes "
        "minutes",
    )
    timeout: float = flag(300, "seconds after which a check counts as hung")
    json: bool = flag(False, "print the findings as JSON")

    def __post_init__(self) -> None:
        if not 0 < self.timeout <= _MOST_SECONDS:
            raise UserError(
                f"--timeout: {self.timeout:g} is out of range. Give above 0, up to {_MOST_SECONDS}."
            )

"""Proteins in ProtGPT2's layout on the way in, and as FASTA, best first, on the way out."""

import logging
import re
from collections.abc import Iterable
from typing import NamedTuple, TextIO

from hfgpt2.data.read.text_files import FASTA_WIDTH
from hfgpt2.errors import UserError
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

_NO_RESIDUE = re.compile(r"[^A-Za-z*-]")


class Protein(NamedTuple):
    residues: str
    perplexity: float
    is_truncated: bool
    unknown: int  # characters that were no residue, and stand as X


def check_prompts(prompts: Iterable[object], marker: str | None) -> None:
    if marker is None:
        raise UserError(
            "FASTA output needs a model that continues text and has an end-of-text token. Use "
            "--output_format jsonl."
        )
    for number, prompt in enumerate(prompts, 1):
        if not isinstance(prompt, str) or residues_of(prompt, marker)[1]:
            raise UserError(
                f"prompt {number}: for FASTA output, a prompt is a protein's first residues, as "
                "letters alone. Leave out headers and numbers."
            )


def residues_of(text: str, marker: str) -> tuple[str, int]:
    """Its residues, with X for each other character, and how many of those there were."""
    residues, unknown = _NO_RESIDUE.subn("X", "".join(text.replace(marker, "").split()))
    return residues.upper(), unknown


def laid_out(prompt: str, marker: str) -> str:
    """As training lays a protein's start out. A prompt that has the marker stays as it is."""
    if prompt.startswith(marker):
        return prompt
    return f"{marker}\n{_wrapped(residues_of(prompt, marker)[0])}"


def scored_text(residues: str, marker: str) -> str:
    return f"{marker}\n{_wrapped(residues)}\n{marker}"


def write_fasta(proteins: list[Protein], file: TextIO) -> None:
    kept = [protein for protein in proteins if protein.residues]
    for rank, protein in enumerate(sorted(kept, key=lambda one: one.perplexity), 1):
        header = f">seq{rank} perplexity={protein.perplexity:.3f} length={len(protein.residues)}"
        header += f" unknown={protein.unknown}" if protein.unknown else ""
        header += " truncated" if protein.is_truncated else ""
        file.write(f"{header}\n{_wrapped(protein.residues)}\n")
    if empty := len(proteins) - len(kept):
        logger.warning(
            "%s empty, and left out. --min_new_tokens avoids that.",
            counted(empty, "sequence is", "sequences are"),
        )
    if odd := sum(protein.unknown > 0 for protein in kept):
        logger.warning(
            "%s had characters that are no residues, written as X. Was this model "
            "trained on proteins?",
            counted(odd, "sequence"),
        )


def _wrapped(residues: str) -> str:
    starts = range(0, len(residues), FASTA_WIDTH)
    return "\n".join(residues[start : start + FASTA_WIDTH] for start in starts)

"""Read the fields of the installed TrainingArguments from its source, which takes a hundredth of
the time that importing it and PyTorch does."""

import ast
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class DeclaredField:
    annotation: str
    default: object  # None where it is computed
    help: str


def declared_fields() -> dict[str, DeclaredField] | None:
    """None unless the source is there, and one class in it declares them all."""
    spec = find_spec("transformers")
    if not (spec and spec.origin):
        return None
    try:
        module = ast.parse(Path(spec.origin).with_name("training_args.py").read_bytes())
    except (OSError, SyntaxError):
        return None
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name == "TrainingArguments" and not node.bases:
            lines = (line for line in node.body if isinstance(line, ast.AnnAssign))
            return {ast.unparse(line.target): _declared(line) for line in lines}
    return None


def _declared(line: ast.AnnAssign) -> DeclaredField:
    given: dict[object, ast.expr | None] = {"default": line.value}
    if isinstance(line.value, ast.Call):
        given = {keyword.arg: keyword.value for keyword in line.value.keywords}
    if isinstance(metadata := given.get("metadata"), ast.Dict):
        given |= dict(zip(map(_literal, metadata.keys), metadata.values, strict=True))
    default, help_ = _literal(given.get("default")), _literal(given.get("help"))
    return DeclaredField(ast.unparse(line.annotation), default, str(help_ or ""))


def _literal(node: ast.expr | None) -> object:
    with suppress(ValueError):
        return node and ast.literal_eval(node)
    return None

"""Released modules and names that have moved. Each still imports from its old place."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# A whole module, under its old name and its new one.
MODULES = {
    "compat.rust_errors": "compat.error_messages",
    "data.blocks": "data.order.blocks",
    "data.byte_pairs": "data.store.byte_pairs",
    "data.cache": "data.store.cache",
    "data.documents": "data.read.documents",
    "data.encoder": "data.store.encoder",
    "data.examples": "tasks.classification.examples",
    "data.finding": "data.read.finding",
    "data.json_files": "data.read.json_files",
    "data.labelled": "tasks.classification.corpus",
    "data.labels": "tasks.classification.labels",
    "data.masking": "tasks.masked",
    "data.named_datasets": "data.read.named_datasets",
    "data.packing": "data.order.packing",
    "data.prepared": "data.store.prepared",
    "data.records": "tasks.classification.records",
    "data.sources": "data.read.sources",
    "data.stream": "data.order.stream",
    "data.tables": "data.read.tables",
    "data.text_files": "data.read.text_files",
    "data.token_files": "data.store.token_files",
    "data.tokenizer_training": "data.store.tokenizer_training",
    "data.tokenizing": "data.store.tokenizing",
    "data.tokens": "data.store.tokens",
    "data.windows": "data.order.windows",
    "models.fast_block": "models.fast.block",
    "models.fast_forward": "models.fast.forward",
    "models.fast_layers": "models.fast.layers",
    "models.fast_path": "models.fast.apply",
    "models.kernel_check": "models.fast.check",
    "models.kernel_choice": "models.fast.choice",
    "models.layers": "models.weights.shrinking",
    "models.loading": "models.weights.loading",
    "models.positions": "models.weights.positions",
    "models.saving": "models.weights.saving",
    "models.weight_files": "models.weights.files",
    "models.weight_fitting": "models.weights.fitting",
    "parallel.tensor_slices": "models.tensor_slices",
    "publishing.stored": "storage.stored",
    "settings.doctor": "settings.commands.doctor",
    "settings.evaluation": "settings.commands.evaluation",
    "settings.export": "settings.commands.export",
    "settings.flags": "settings.sources.flags",
    "settings.generation": "settings.commands.generation",
    "settings.layers": "settings.sources.precedence",
    "settings.plan": "settings.commands.plan",
    "settings.predict": "settings.commands.predict",
    "settings.recipe": "settings.sources.recipe",
    "settings.serving": "settings.commands.serving",
    "settings.setups": "settings.commands.setups",
    "settings.shrink": "settings.commands.shrink",
    "settings.spellings": "settings.sources.spellings",
    "settings.zero_json": "settings.sources.zero_json",
    "training.accuracy": "tasks.accuracy",
    "training.agreement": "training.resume.agreement",
    "training.best": "training.resume.checkpoints",
    "training.budget": "training.clock",
    "training.checkpoints": "training.resume.checkpoints",
    "training.divergence": "training.stopping",
    "training.evaluation_only": "training.evaluation",
    "training.identity": "training.resume.identity",
    "training.optimizers": "training.engine.optimizers",
    "training.output_folder": "training.resume.output_folder",
    "training.pipeline": "training.engine.pipeline",
    "training.progress": "training.reporting.progress",
    "training.results": "training.reporting.results",
    "training.run_state": "training.resume.run_state",
    "training.small_optimizers": "training.engine.optimizers",
    "training.start": "training.resume.start",
    "training.step": "training.engine.step",
    "training.summary": "training.reporting.summary",
    "training.task": "tasks.base",
    "training.tensors": "training.engine.tensors",
}
# A name that has left its module. If that module is in the table above, give its new name.
NAMES = {
    "models.fast.block:_compiled": "models.fast.block:compiled_once",
    "models.fast.layers:pack_for_good": "models.fast.layers:prepack_for_inference",
    "parallel.partition:stage_costs": "models.stages:stage_costs",
    "parallel.partition:stage_layers": "models.stages:stage_layers",
    "errors:OUT_OF_MEMORY": "compat.error_messages:OUT_OF_MEMORY",
    "kernels.native.decoding.library:Run": "kernels.native.decoding.library:Span",
    "models.classifiers:fit_for_rows": "tasks.classification.examples:fit_for_rows",
    "models.classifiers:require_same_form": "tasks.classification.examples:require_same_form",
    "models.classifiers:trained_length": "tasks.classification.examples:trained_length",
    "models.heads:require_task": "models.heads:require_head",
    "models.heads:set_task": "models.heads:set_head",
    "models.heads:task_of": "models.heads:head_of",
    "planning.fitting:with_flags": "planning.flags:with_flags",
    "data.order.blocks:Rows": "data.order.blocks:RowBlocks",
    "data.order.stream:Place": "data.order.stream:Bookmark",
    "data.order:collate": "data.order.blocks:collate",
    "data.order:BatchPlan": "data.order.steps:BatchPlan",
    "data.order:Step": "data.order.steps:Step",
    "data.order:TrainData": "data.order.steps:TrainData",
    "data.order:IndexedData": "data.order.steps:IndexedData",
    "data.order:too_few_blocks": "data.order.steps:too_few_blocks",
    "data.order:permutation": "data.order.steps:permutation",
    "data.order:split": "data.order.steps:split",
    "data.order:make_step": "data.order.steps:make_step",
    "data.order:EvaluationBatches": "data.order.steps:EvaluationBatches",
    "data.order:evaluation_batches": "data.order.steps:evaluation_batches",
    "data.read.sources:Source": "data.read.sources:DataFile",
    "data.read.tables:read_arrow": "data.read.arrow_files:read_arrow",
    "data.scored_rows:Row": "data.scored_rows:ScoredRow",
    "data.scored_rows:Rows": "data.scored_rows:ScoredRows",
    "data.splits:Split": "data.splits:TokenSplit",
    "data.store.cache:Cache": "data.store.cache:DataCache",
    "data.store.token_files:CHECK_WHOLE_UP_TO_TOKENS": "data.store.tokens:CHECK_WHOLE_UP_TO_TOKENS",
    "settings.checks:check_task": "settings.task:check_task",
    "settings.commands.tune:trial_base": "settings.commands.trials:trial_base",
    "settings.commands.tune:trial_settings": "settings.commands.trials:trial_settings",
    "settings.sources.flags:parse_sections": "settings.sources.command_line:parse_sections",
    "settings.sources.flags:read_flags": "settings.sources.command_line:read_flags",
    "settings.task:BERT": "tasks.masked:BERT",
    "tasks.base:Batch": "data.order.blocks:MicroBatch",
    "tasks.base:CausalLM": "tasks.causal:CausalLM",
    "tasks.base:Classification": "tasks.classification.task:Classification",
    "tasks.base:MaskedLM": "tasks.masked:MaskedLM",
    "tasks.classification.examples:ExampleData": "tasks.classification.examples:LabelledData",
    "tasks.classification.examples:Examples": "tasks.classification.examples:LabelledRows",
    "tasks.classification.records:Table": "data.read.rows:Table",
    "training.metrics:Confusion": "tasks.classification.labels:Confusion",
    "training.metrics:LabelScores": "tasks.classification.labels:LabelScores",
    "training.metrics:label_metrics": "tasks.classification.labels:label_metrics",
    "training.metrics:label_scores": "tasks.classification.labels:label_scores",
    "training.metrics:token_metrics": "tasks.losses:token_metrics",
}

_PACKAGE = "hfgpt2."


def _left(module: str) -> dict[str, str]:
    prefix = module.removeprefix(_PACKAGE) + ":"
    return {old.removeprefix(prefix): new for old, new in NAMES.items() if old.startswith(prefix)}


def _forward_names(module: ModuleType) -> None:
    left = _left(module.__name__)

    def __getattr__(name: str) -> object:
        if name not in left:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        home, _, new_name = left[name].partition(":")
        return getattr(import_module(_PACKAGE + home), new_name)

    vars(module)["__getattr__"] = __getattr__


class _Gone(Loader):
    def exec_module(self, module: ModuleType) -> None:
        if new := MODULES.get(module.__name__.removeprefix(_PACKAGE)):
            # The same object, so that patching it under either name has the same effect.
            sys.modules[module.__name__] = import_module(_PACKAGE + new)
        else:
            _forward_names(module)


class _Forwarding(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward_names(module)


class Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PACKAGE):
            return None
        if name.removeprefix(_PACKAGE) in MODULES:
            return ModuleSpec(name, _Gone())
        if not _left(name):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(name, _Gone())
        spec.loader = _Forwarding(name, spec.origin)
        return spec

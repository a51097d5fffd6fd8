"""What the benchmark measures."""

from dataclasses import dataclass, replace
from itertools import product

PEERS = {
    "stock": "Stock Trainer as users run it (sdpa, ZeRO-2)",
    "trainer": "Trainer, tuned (sdpa, fused AdamW, no DeepSpeed)",
    "trainer_compiled": "Trainer, tuned, with torch.compile",
    "trl": "trl SFTTrainer, tuned (chunked loss, fused AdamW)",
    "trl_compiled": "trl SFTTrainer, tuned, with torch.compile",
    "nano": "nanoGPT's model and loop",
    "nano_compiled": "nanoGPT's model and loop, with torch.compile",
}
# Flags on top of zero2.json.
OURS = {
    "ours": [],
    "ours_compiled": ["--torch_compile", "true"],
    "ours_off": ["--checkpointing", "off"],
    "ours_full": ["--checkpointing", "full"],
    "ours_fastest": ["--checkpointing", "off", "--torch_compile", "true"],
    "ours_plain": ["--deepspeed", "none", "--checkpointing", "selective"],
    "ours_engine": ["--keep_deepspeed_engine", "true"],
}
# Inside the stock Trainer, with no DeepSpeed. lever.py turns them into kernels.
LEVERS = {
    "none": "Stock model (sdpa, fused AdamW)",
    "attention": "+ our attention",
    "loss": "+ head and loss in chunks",
    "fused": "+ fused GELU and dropout",
    "pages": "+ reused pages, on a CPU (all levers)",
    "native": "All levers, with our matmul in place of PyTorch's",
    "onednn": "All levers, with oneDNN's matmul in place of PyTorch's",
    "compiled": "All levers, compiled",
    "selective": "All levers, with selective checkpointing",
    "full": "All levers, with full checkpointing",
}
SIDES = {
    "speed": ["ours", "stock", "ours_compiled", *list(PEERS)[1:]],
    "levers": [*LEVERS, "ours"],
    "memory": ["ours", "stock", "ours_off", "ours_full"],
    "context": ["ours", "stock"],
}


@dataclass(frozen=True)
class Shape:
    layers: int = 12
    width: int = 768
    heads: int = 12
    vocabulary: int = 50257
    positions: int = 1024
    # Given these two, it is a Llama.
    inner: int = 0
    key_value_heads: int = 0

    @property
    def dropout_rates(self) -> list[str]:
        return ["attention_dropout"] if self.inner else ["attn_pdrop", "resid_pdrop", "embd_pdrop"]

    def sliced(self, layers: int) -> "Shape":
        """Fewer layers, and a vocabulary cut in step, so the head keeps its share of the work."""
        layers = min(layers, self.layers)
        return replace(self, layers=layers, vocabulary=self.vocabulary * layers // self.layers)

    def flops_per_token(self, length: int) -> int:
        """Matmuls alone, forward and backward. Causal attention is half of the full square."""
        block = 12 * self.width**2
        if self.inner:
            keys = self.width * self.key_value_heads // self.heads
            block = self.width * (2 * self.width + 2 * keys + 3 * self.inner)
        weights = self.layers * block + self.vocabulary * self.width
        return 6 * weights + 6 * self.layers * length * self.width


SHAPES = {
    "124m": Shape(),
    "smollm2": Shape(30, 576, heads=9, vocabulary=49152, inner=1536, key_value_heads=3),
    "tiny": Shape(layers=2, width=64, heads=2, vocabulary=503, positions=64),
}


@dataclass(frozen=True)
class Case:
    """One process. It takes a warm-up step, then `steps` timed ones."""

    part: str
    side: str
    shape: Shape
    precision: str
    dropout: float
    batch: int
    length: int
    steps: int
    accumulation: int = 1

    @classmethod
    def from_dict(cls, values: dict) -> "Case":
        return cls(**values | {"shape": Shape(**values["shape"])})


def plan(args, precisions: list[str]) -> list[Case]:
    """Sides alternate within a round, and every other round runs them backwards."""
    cases = []
    for part in args.parts:
        shape = SHAPES[args.shape]
        shape = shape.sliced(args.layers) if args.layers else shape
        lengths = [shape.positions]
        if part == "context":
            lengths = [shape.positions * factor for factor in (1, 2, 4, 8)]
            shape = replace(shape, positions=lengths[-1])
        batch = args.batch or {"memory": 4, "context": 1}.get(part, 2)
        dropouts = args.dropouts or ([0.1, 0.0] if part == "speed" else [0.1])
        possible = SIDES[part] if part == "levers" else [*OURS, *PEERS]
        sides = [side for side in args.sides or SIDES[part] if side in possible]
        # Peak memory barely varies, and is reached once the optimizer has its state.
        rounds, steps = (args.rounds, args.steps) if part in ("speed", "levers") else (1, 1)
        for turn, precision, dropout, length in product(
            range(rounds), precisions, dropouts, lengths
        ):
            for side in sides[:: -1 if turn % 2 else 1]:
                cases.append(Case(part, side, shape, precision, dropout, batch, length, steps))
    return cases

"""The runs that `benchmarks.memory` measures.

The memory model's constants were fitted to the first group, and its terms were written with the
calibration cases in view too. The held-out ones share no model shape with either. Once a held-out
case has led to a change in the model, move it to the calibration cases, with the others of its
shape, and write a new one.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    kind: str
    layers: int
    width: int
    vocabulary: int

    def __str__(self) -> str:
        return f"{self.kind}-{self.layers}x{self.width}-{self.vocabulary}"


@dataclass(frozen=True)
class Case:
    shape: Shape
    batch: int
    length: int
    flags: str = ""
    ranks: int = 1
    from_scratch: bool = False

    def __str__(self) -> str:
        start = "scratch" if self.from_scratch else "pretrained"
        return f"{self.shape} {start} {self.ranks}x{self.batch}x{self.length} {self.flags}".strip()


STOCK = "--attention sdpa --fused_kernels false"
EAGER = "--attention eager --fused_kernels false"
ACCUMULATE = "--gradient_accumulation_steps 2"
PIPELINE = f"--pipeline_stages 2 {ACCUMULATE}"

WIDE = Shape("gpt2", 4, 1024, 50257)
DEEP = Shape("gpt2", 8, 1024, 4000)
NARROW = Shape("gpt2", 12, 256, 8000)
NEO = Shape("gpt_neo", 8, 256, 50257)
BERT = Shape("bert", 8, 256, 30522)

CONSTANTS = [
    Case(Shape("gpt2", 2, 256, 1000), 1, 64),
    Case(Shape("gpt2", 2, 256, 1000), 1, 64, "--deepspeed zero2"),
    Case(WIDE, 1, 128),
    Case(WIDE, 1, 128, "--deepspeed zero2"),
    Case(WIDE, 1, 128, "--deepspeed zero3"),
    Case(WIDE, 1, 128, "--deepspeed zero2_offload"),
    Case(WIDE, 1, 128, "--deepspeed baseline"),
    Case(WIDE, 1, 128, f"--precision bf16 {ACCUMULATE}"),
    Case(DEEP, 1, 64, f"--deepspeed zero2 --precision fp32 {ACCUMULATE}"),
    Case(DEEP, 1, 64, f"--deepspeed zero1 {ACCUMULATE}", ranks=2),
    Case(DEEP, 1, 64, "--deepspeed zero3 --precision fp32", ranks=2, from_scratch=True),
    Case(DEEP, 1, 64, "--deepspeed zero3_offload", from_scratch=True),
    Case(DEEP, 1, 64, ranks=2, from_scratch=True),
    Case(WIDE, 1, 64, "--deepspeed zero2", ranks=2, from_scratch=True),
    Case(NARROW, 8, 512),
    Case(NARROW, 8, 512, "--precision bf16"),
    Case(NARROW, 16, 512, "--deepspeed zero2"),
    Case(NARROW, 16, 256, "--checkpointing full"),
    Case(NARROW, 2, 1024, STOCK),
    Case(NARROW, 4, 512, "--deepspeed baseline"),
    Case(NARROW, 4, 512, f"{STOCK} --precision bf16"),
    Case(NEO, 2, 1024, f"{STOCK} --checkpointing full"),
    Case(NEO, 2, 1024, "--deepspeed zero3"),
    Case(WIDE, 1, 128, "--optim adafactor --checkpointing full"),
    Case(WIDE, 1, 256, "--lora_rank 8 --precision bf16"),
    Case(DEEP, 1, 256, "--lora_rank 8 --deepspeed zero2"),
    Case(WIDE, 1, 64, f"{PIPELINE} --precision bf16", ranks=2),
    Case(NARROW, 4, 512, PIPELINE, ranks=2),
    Case(DEEP, 1, 64, "--optim adamw_8bit"),
    Case(DEEP, 1, 64, "--deepspeed zero3_nvme"),
    Case(BERT, 8, 256, "--task mlm"),
]

SMALL = Shape("gpt2", 12, 768, 50257)
SHORT = Shape("gpt2", 3, 1280, 20000)
MIDDLE = Shape("gpt2", 6, 512, 32000)
LONG = Shape("gpt2", 16, 192, 5000)
OTHER_NEO = Shape("gpt_neo", 4, 640, 25000)
THIRD_NEO = Shape("gpt_neo", 6, 704, 16000)
OTHER_BERT = Shape("bert", 6, 384, 21128)

CALIBRATION = [
    Case(SMALL, 1, 512, "--deepspeed zero2"),
    Case(MIDDLE, 2, 512),
    Case(LONG, 2, 1024, EAGER),
    Case(SHORT, 1, 128, "--deepspeed zero3 --max_steps 3"),
    Case(SMALL, 1, 256, "--optim sm3 --checkpointing full"),
    Case(SMALL, 2, 512, "--lora_rank 16 --precision bf16"),
    Case(SHORT, 1, 96, "--deepspeed zero1 --precision fp32"),
    Case(SHORT, 1, 64, f"--deepspeed zero2 {ACCUMULATE}", ranks=2),
    Case(SHORT, 2, 64, f"--deepspeed zero2_offload {ACCUMULATE}", from_scratch=True),
    Case(SHORT, 1, 128, f"--optim adafactor --precision bf16 {ACCUMULATE}"),
    Case(MIDDLE, 1, 128, "--deepspeed zero3 --max_steps 3", ranks=2),
    Case(MIDDLE, 2, 512, f"{STOCK} --deepspeed zero2"),
    Case(MIDDLE, 1, 256, f"{PIPELINE} --precision bf16", ranks=2),
    Case(MIDDLE, 1, 256, "--deepspeed zero3_offload --precision fp32"),
    Case(MIDDLE, 1, 128, "--optim adamw_8bit"),
    Case(LONG, 3, 2048, "--checkpointing selective"),
    Case(LONG, 24, 384, "--deepspeed zero1 --checkpointing off"),
    Case(LONG, 8, 512, f"{STOCK} --checkpointing full"),
    Case(OTHER_NEO, 1, 2048, "--deepspeed zero2 --checkpointing full"),
    Case(OTHER_NEO, 1, 768, "--deepspeed baseline"),
    Case(OTHER_NEO, 1, 128, "--precision bf16", ranks=2, from_scratch=True),
    Case(THIRD_NEO, 1, 896, "--deepspeed zero3 --checkpointing full --max_steps 3"),
    Case(THIRD_NEO, 2, 96, "--deepspeed zero1 --precision fp32", ranks=2, from_scratch=True),
    Case(THIRD_NEO, 1, 384, "--deepspeed zero2_offload"),
    Case(THIRD_NEO, 1, 1280, f"{EAGER} --checkpointing full"),
    Case(OTHER_BERT, 6, 384, "--task mlm --deepspeed zero2 --checkpointing off"),
    Case(Shape("gpt2", 9, 640, 4000), 3, 700, "--deepspeed zero2 --precision fp32"),
    Case(Shape("llama", 10, 384, 14000), 2, 768),
    Case(Shape("llama", 6, 384, 9000), 2, 512, f"{STOCK} --precision bf16"),
    Case(Shape("qwen2", 5, 512, 30000), 3, 512, "--deepspeed zero2"),
    Case(Shape("qwen3", 8, 384, 24000), 3, 640, "--precision bf16 --checkpointing selective"),
    Case(Shape("gemma3_text", 6, 384, 40000), 2, 768, "--lora_rank 16 --precision bf16"),
    Case(Shape("gpt_neox", 6, 448, 18000), 4, 448, "--deepspeed zero3"),
    Case(Shape("gpt_bigcode", 8, 448, 11000), 4, 512, "--precision bf16"),
    Case(Shape("gpt_neo", 6, 576, 13000), 1, 1152, f"{EAGER} --checkpointing full"),
    Case(Shape("llama", 7, 512, 21000), 2, 576, "--deepspeed zero2 --precision fp32"),
    Case(Shape("llama", 14, 256, 12000), 3, 512, f"--precision bf16 {ACCUMULATE}"),
    Case(Shape("qwen2", 6, 384, 45000), 1, 1024, "--lora_rank 8"),
    Case(Shape("qwen3", 5, 512, 16000), 3, 448, "--deepspeed zero3"),
    Case(Shape("qwen3", 7, 256, 10000), 2, 640, STOCK),
    Case(Shape("gemma3_text", 8, 256, 50000), 2, 640, "--checkpointing selective"),
    Case(Shape("gpt_neox", 9, 320, 26000), 3, 576),
    Case(Shape("gpt_bigcode", 5, 576, 15000), 3, 640, "--deepspeed zero1 --checkpointing full"),
    Case(Shape("gpt_bigcode", 9, 320, 22000), 2, 704, f"{STOCK} --checkpointing full"),
]

LEXICAL = Shape("gpt2", 5, 896, 40000)
PLAIN = Shape("gpt2", 10, 448, 12000)
FLAT = Shape("gpt2", 2, 1536, 9000)
TALL = Shape("gpt2", 20, 320, 3000)
THIRD_BERT = Shape("bert", 10, 576, 28996)
MEGATRON = Shape("megatron-bert", 6, 832, 14000)

HELD_OUT = [
    Case(LEXICAL, 2, 160),
    Case(FLAT, 3, 96, f"--deepspeed zero2 {ACCUMULATE}"),
    Case(TALL, 2, 640, STOCK),
    Case(LEXICAL, 1, 80, f"--deepspeed zero2 {ACCUMULATE}", ranks=2),
    Case(FLAT, 1, 112, "--deepspeed zero3 --max_steps 3", ranks=2),
    Case(PLAIN, 2, 320, f"{PIPELINE} --precision bf16", ranks=2),
    Case(FLAT, 2, 48, "--deepspeed zero3_offload --precision fp32"),
    Case(LEXICAL, 1, 192, "--optim adamw_8bit"),
    Case(LEXICAL, 1, 448, "--optim adafactor --precision bf16 --checkpointing full"),
    Case(PLAIN, 5, 320, "--optim sm3 --checkpointing selective", from_scratch=True),
    Case(PLAIN, 3, 384, f"{STOCK} --deepspeed zero2"),
    Case(TALL, 7, 448, "--deepspeed zero1 --checkpointing off"),
    Case(LEXICAL, 3, 384, "--lora_rank 32 --deepspeed zero2"),
    Case(MEGATRON, 4, 192, "--task mlm --precision bf16"),
    Case(THIRD_BERT, 8, 128, "--task classification --deepspeed zero2 --checkpointing off"),
    Case(PLAIN, 6, 160, "--task classification"),
    Case(Shape("gpt2", 7, 576, 6000), 2, 900, "--deepspeed zero1 --precision fp32"),
    Case(Shape("gpt_neo", 8, 448, 9000), 1, 1216, f"{EAGER} --checkpointing full"),
    Case(Shape("llama", 12, 256, 17000), 2, 608, f"--precision bf16 {ACCUMULATE}"),
    Case(Shape("llama", 5, 640, 8000), 2, 416, "--deepspeed zero2"),
    Case(Shape("qwen2", 8, 256, 33000), 2, 544, "--lora_rank 16"),
    Case(Shape("qwen3", 6, 384, 19000), 1, 960, "--deepspeed zero3 --precision fp32"),
    Case(Shape("gemma3_text", 7, 384, 28000), 2, 480),
    Case(Shape("gpt_neox", 7, 384, 12000), 2, 832, "--precision bf16 --checkpointing selective"),
    Case(Shape("gpt_bigcode", 6, 384, 7000), 3, 448, f"{STOCK} --checkpointing full"),
]

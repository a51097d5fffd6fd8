"""The results file, as Markdown."""

from collections import defaultdict
from statistics import median

from .cases import LEVERS, OURS, PEERS, Case

GIB = 2**30
LABELS = (
    PEERS
    | LEVERS
    | {side: f"**hfgpt2** (`{' '.join(['zero2.json', *flags])}`)" for side, flags in OURS.items()}
)
CAVEATS = {
    "CPU": "These ratios hold for this CPU. They say nothing about a GPU. Memory is peak RSS.",
    "GPU": "These ratios hold for this card. Memory is the peak allocated on it.",
}


class Side:
    """All rounds of one case."""

    def __init__(self, records: list[dict]):
        self.case = Case.from_dict(records[0]["case"])
        self.runs = [record for record in records if "failure" not in record]
        self.failures = [record["failure"] for record in records if "failure" in record]
        tokens = self.case.batch * self.case.accumulation * self.case.length
        self.rates = [tokens / seconds for run in self.runs for seconds in run["step_seconds"]]
        self.rate = median(self.rates) if self.runs else None
        self.peak = median(run["peak_memory_bytes"] for run in self.runs) if self.runs else None


def render(records: list[dict]) -> str:
    """Figures from different machines or library versions never share a table."""
    blocks = []
    for own in grouped(
        records, lambda r: (r["machine"]["hardware"], *r["machine"]["versions"].values())
    ):
        machine = own[0]["machine"]
        ceilings = {
            precision: max(
                (r["machine"]["ceilings"][precision] for r in own), key=lambda c: c["flops"]
            )
            for precision in machine["ceilings"]
        }
        versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
        best = "; ".join(
            f"{name} {found['flops'] / 1e9:,.0f} GFLOP/s ({found['back_end']})"
            for name, found in ceilings.items()
        )
        blocks += [
            f"### {machine['hardware']}",
            f"{CAVEATS[machine['hardware'][:3]]} {versions}. Matmul ceiling: {best}.",
        ]
        for part in grouped(own, lambda record: title(Case.from_dict(record["case"]))):
            rounds = grouped(part, lambda r: (r["case"]["side"], r["case"]["length"]))
            sides = sorted(map(Side, rounds), key=lambda s: list(LABELS).index(s.case.side))
            case = sides[0].case
            rows = [row(side, sides, ceilings[case.precision]["flops"]) for side in sides]
            blocks += [f"#### {title(case)}", table(rows)]
    return "\n\n".join(blocks)


def grouped(records: list[dict], key) -> list[list[dict]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return list(groups.values())


def title(case: Case) -> str:
    shape = case.shape
    length = "" if case.part == "context" else f"{case.length:,} tokens, "
    accumulation = f" x {case.accumulation}" if case.accumulation > 1 else ""
    return (
        f"{case.part.capitalize()}: {case.precision}, dropout {case.dropout:g}, {length}"
        f"micro-batch {case.batch}{accumulation} ({shape.layers} layers, {shape.width} wide, "
        f"vocabulary {shape.vocabulary:,})"
    )


def row(side: Side, sides: list[Side], ceiling: float) -> dict[str, str]:
    case = side.case
    asides = [note for run in side.runs for note in run.get("asides", ())]
    notes = "; ".join(dict.fromkeys(side.failures + asides))
    cells = {"Set-up": LABELS[case.side] + (f": {notes}" if notes else "")}
    if case.part == "context":
        cells["Tokens"] = f"{case.length:,}"
    if not side.runs:
        return cells

    def other(name: str, length: int = case.length) -> Side | None:
        found = (s for s in sides if s.runs and (s.case.side, s.case.length) == (name, length))
        return next(found, None)

    stock = other("none" if case.part == "levers" else "stock")
    if case.part in ("speed", "levers"):
        cells["Tokens/s"] = spread(side.rates, ",.0f")
        cells["Times stock"] = f"{side.rate / stock.rate:.2f}" if stock else ""
        cells["Of ceiling"] = f"{side.rate * case.shape.flops_per_token(case.length) / ceiling:.0%}"
    cells["Peak GiB"] = f"{side.peak / GIB:.2f}"
    if case.part == "memory":
        cells["Of stock"] = f"{side.peak / stock.peak:.0%}" if stock else ""
    if case.part == "context":
        half = other(case.side, case.length // 2)
        added = f"{(side.peak - half.peak) / 2**20 / half.case.length:.2f}" if half else ""
        cells["MiB per added token"] = added
    if case.part == "speed":
        extra = [run["first_step_seconds"] - median(run["step_seconds"]) for run in side.runs]
        cells["Launch to first step, s"] = spread(
            [run["startup_seconds"] for run in side.runs], ".1f"
        )
        cells["Compile and warm-up, s"] = spread(extra, ".1f")
    if case.part in ("speed", "levers"):
        cells["Runs, steps"] = f"{len(side.runs)}, {len(side.rates)}"
    return cells


def spread(values: list[float], style: str) -> str:
    extremes = f" ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else ""
    return f"{median(values):{style}}{extremes}"


def table(rows: list[dict[str, str]]) -> str:
    columns = list(max(rows, key=len))
    lines = [columns, ["---"] + ["--:"] * (len(columns) - 1)]
    lines += [[cells.get(column, "") for column in columns] for cells in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)

"""Charts of one run, and of several set-ups side by side."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

# Apart for colour-blind readers too.
GREY, ORANGE, BLUE = "#8c8c8c", "#e69f00", "#0072b2"
MOST_MARKERS = 40
MOST_BAR_GROUPS = 5

Points = list[tuple[float, float]]


def plot_run(log_history: list[dict[str, Any]], path: Path) -> None:
    """Draw loss, learning rate and throughput by step, from Trainer's log."""

    def logged(key: str) -> Points:
        return [(entry["step"], entry[key]) for entry in log_history if entry.get(key) is not None]

    figure = Figure(figsize=(8, 7), layout="constrained")
    loss, rate, speed = figure.subplots(3, sharex=True, height_ratios=[2, 1, 1])
    _line(loss, logged("loss"), color=BLUE, label="training")
    _line(loss, logged("eval_loss"), color=ORANGE, label="validation")
    _line(rate, logged("learning_rate"), color=BLUE)
    _line(speed, logged("tokens_per_second"), color=BLUE)
    _style(loss, "Loss (nats per target)", from_zero=False)
    _style(rate, "Learning rate")
    _style(speed, "Throughput (tokens/s)")
    if loss.lines:
        loss.legend(frameon=False)
    speed.set_xlabel("Step")
    speed.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    figure.savefig(path, dpi=120)


def plot_by_epoch(series: dict[str, Points], title: str, path: Path, *, bars: bool) -> None:
    """Draw one measure of the three set-ups. Bars suit amounts, while there are few epochs."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    epochs = sorted({epoch for points in series.values() for epoch, _ in points})
    colors = GREY, ORANGE, BLUE
    if bars and len(epochs) <= MOST_BAR_GROUPS:
        for index, (label, points) in enumerate(series.items()):
            if points:
                places = [epochs.index(epoch) + 0.28 * (index - 1) for epoch, _ in points]
                heights = [value for _, value in points]
                drawn = axes.bar(places, heights, 0.26, color=colors[index], label=label)
                axes.bar_label(drawn, fmt=_number, padding=2, fontsize=9)
        axes.set_xticks(range(len(epochs)), [f"{epoch:.3g}" for epoch in epochs])
        axes.set_xlim(-0.6, len(epochs) - 0.4)
    else:
        # Equal losses are the hoped-for result, so each line must show beneath the next.
        for index, (label, points) in enumerate(series.items()):
            width = 5.5 - 2 * index
            _line(
                axes, points, color=colors[index], label=label, lw=width, markersize=2 * width + 2
            )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    _style(axes, title, from_zero=bars)
    axes.set_xlabel("Epoch")
    if epochs:
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


def plot_rates(rounds: dict[str, dict[float, float | None]], chosen: float, path: Path) -> None:
    """Draw validation loss by learning rate, a line for each length of trial."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for label, losses in rounds.items():
        points = [(rate, loss) for rate, loss in losses.items() if loss is not None]
        _line(axes, points, label=label)
    axes.axvline(chosen, color=GREY, linestyle=":", label="chosen")
    _style(axes, "Validation loss at the end of each trial", from_zero=False)
    rates = sorted({rate for losses in rounds.values() for rate in losses})
    axes.set(xscale="log", xlabel="Learning rate")
    axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def _line(axes: Axes, points: Points, **style: Any) -> None:
    if points:
        marker = "o" if len(points) <= MOST_MARKERS else None
        style.setdefault("markersize", 4)
        axes.plot(*zip(*points, strict=True), marker=marker, **style)


def _style(axes: Axes, title: str, *, from_zero: bool = True) -> None:
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.set_axisbelow(True)
    if not axes.has_data():
        axes.text(0.5, 0.5, "nothing logged", transform=axes.transAxes, ha="center", color=GREY)
        axes.set_yticks([])
    elif from_zero:
        axes.set_ylim(0, 1.12 * axes.dataLim.y1 or 1)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _number(value)))
    else:
        axes.ticklabel_format(axis="y", useOffset=False)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

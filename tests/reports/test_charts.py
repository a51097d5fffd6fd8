import pytest
from matplotlib.figure import Figure

from hfgpt2.reports.charts import plot_by_epoch, plot_run


@pytest.fixture
def drawn(monkeypatch):
    """The figures that were saved."""
    figures, save = [], Figure.savefig

    def spy(figure, *args, **options):
        figures.append(figure)
        save(figure, *args, **options)

    monkeypatch.setattr(Figure, "savefig", spy)
    return figures


def lines(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def test_a_run_shows_loss_rate_and_throughput(tmp_path, drawn):
    history = [
        {"step": 0, "eval_loss": 4.0},
        {"step": 1, "loss": 3.5, "learning_rate": 0.5, "tokens_per_second": 100},
        {"step": 2, "loss": 3.0, "learning_rate": 0.25, "tokens_per_second": 120},
        {"step": 2, "eval_loss": 3.25},
        {"step": 2, "train_loss": 3.25},
    ]
    plot_run(history, tmp_path / "run.png")
    loss, rate, speed = drawn[0].axes
    assert lines(loss) == [[[1, 3.5], [2, 3.0]], [[0, 4.0], [2, 3.25]]]
    assert lines(rate) == [[[1, 0.5], [2, 0.25]]]
    assert lines(speed) == [[[1, 100], [2, 120]]]
    assert speed.get_ylim()[0] == 0
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("history", [[], [{"step": 1, "loss": float("nan"), "learning_rate": 0.0}]])
def test_a_run_with_little_to_show_still_gets_its_chart(tmp_path, history):
    plot_run(history, tmp_path / "run.png")
    assert (tmp_path / "run.png").exists()


def test_few_epochs_are_bars_and_many_are_lines(tmp_path, drawn):
    for count in 2, 20:
        points = [(epoch, 10.0 * epoch) for epoch in range(1, count + 1)]
        plot_by_epoch({"a": [], "b": points, "c": points}, "Time", tmp_path / "t.png", bars=True)
    few, many = (figure.axes[0] for figure in drawn)
    assert [bar.get_height() for bar in few.patches] == [10, 20, 10, 20]
    assert [len(line) for line in lines(many)] == [20, 20]

"""Draws the course's pictures: `python docs/course/draw.py`."""

from pathlib import Path

from distmat import MC, MR, STAR, VC, Communicator, DistMatrix, DistTensor, Grid, simulate
from distmat.pictures import svg
from distmat.pictures.figure import Figure, figure_of

FOLDER = Path(__file__).parent / "pictures"


def on_six_ranks(comm: Communicator) -> dict[str, str]:
    grid = Grid(comm, height=2)

    def matrix(pair, shape=(5, 7), **options):
        return DistMatrix(grid, pair, shape=shape, backend="numpy", **options)

    return {
        "grid": svg(grid),
        "mc-mr": svg(matrix((MC, MR))),
        "star-vc": svg(matrix((STAR, VC))),
        "mc-star": svg(matrix((MC, STAR))),
        "aligned": svg(matrix((MC, MR), align=(1, 2))),
        "star-mr": svg(matrix((STAR, MR), (1, 7))),
        "route": svg(matrix((MC, MR), (4, 6)).route((MC, STAR))),
        "panel-a": svg(matrix((MC, STAR), (6, 2)), "A panel of A, as [MC,STAR]"),
        "panel-b": svg(matrix((STAR, MR), (2, 6)), "A panel of B, as [STAR,MR]"),
        "cholesky-done": svg(matrix((MC, MR), (8, 4)), "L₀ stays in [MC,MR]"),
        "cholesky-top": svg(matrix((STAR, MR), (4, 4)), "L₁₀, as [STAR,MR]"),
        "cholesky-panel": svg(matrix((VC, STAR), (8, 4)), "S, as [VC,STAR]"),
    }


def on_four_ranks(comm: Communicator) -> dict[str, str]:
    grid = Grid(comm, height=4)
    by_sample, by_feature = (
        DistMatrix(grid, pair, shape=(8, 8), backend="numpy") for pair in [(STAR, VC), (MC, MR)]
    )
    image = DistTensor(grid, (1, 1, 8, 8), {"height": 2, "width": 2}, halo=1, backend="numpy")
    return {
        "data-parallel": svg(by_sample, "Data-parallel: features × samples in [STAR,VC]"),
        "model-parallel": svg(by_feature, "Model-parallel: features × samples in [MC,MR]"),
        "halos": svg(image),
    }


def on_two_ranks(comm: Communicator) -> dict[str, str]:
    grid = Grid(comm)

    def split_by(name, axis):
        (panel,) = figure_of(DistTensor(grid, (1, 6, 8), {axis: 2}, backend="numpy")).panels
        notes = ["Each cell shows the rank that owns the entry."]
        notes += ["Tokens run down, and features run across."]
        return svg(Figure(f"6 tokens × 8 features, split by {name}", [panel], notes))

    return {"tokens": split_by("tokens", "channel"), "features": split_by("features", "width")}


def pictures() -> dict[str, str]:
    """The text of each picture, by its file's name."""
    jobs = [(6, on_six_ranks), (4, on_four_ranks), (2, on_two_ranks)]
    return {
        f"{name}.svg": text for ranks, job in jobs for name, text in simulate(ranks, job)[0].items()
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pictures().items():
        (FOLDER / name).write_text(text, encoding="utf-8")

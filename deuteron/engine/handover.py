"""Carrying training on in a session with another grid, dtype or backend."""

from __future__ import annotations

from deuteron.engine.session import Session
from distmat import DistMatrix


def hand_over(old: Session, new: Session) -> None:
    """Give `new` the weights, optimizer state and counters of `old`, one matrix at a time."""
    before, after = ([w.shape for w in session.network.weights] for session in (old, new))
    if before != after:
        raise ValueError(
            "the model cannot go on training, because its weights would change shape with this "
            "data; call model.setup(...) to start afresh"
        )
    new.steps_done, new.epochs_done = old.steps_done, old.epochs_done
    for source, target in zip(old.network.weights, new.network.weights, strict=True):
        _move(source.values, target.values)
        if source in old.optimizers:
            was, now = old.optimizers[source], new.optimizers[target]
            now.steps, now.optimizer = was.steps, was.optimizer
            for name, matrix in was.matrices.items():
                _move(matrix, now.matrices[name])


def _move(source: DistMatrix, target: DistMatrix) -> None:
    target.assign(source.to_numpy())

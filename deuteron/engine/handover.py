"""Carrying training on in a session with another grid, dtype, backend or objective."""

from __future__ import annotations

from deuteron.engine.session import Session
from distmat import DistMatrix
from layers import Weights


def hand_over(old: Session, new: Session) -> None:
    """Give `new` the weights, optimizer state and counters of `old`, one matrix at a time.

    Weights that `old` does not have keep their first values.
    """
    known = dict(zip(old.network.origins, old.network.weights, strict=True))
    places = zip(new.network.origins, new.network.weights, strict=True)
    pairs = [(known[origin], weights) for origin, weights in places if origin in known]
    for source, target in pairs:
        require_same_shape(target, source.shape == target.shape)
    new.steps_done, new.epochs_done = old.steps_done, old.epochs_done
    for source, target in pairs:
        _move(source.values, target.values)
        was, now = old.optimizers.get(source), new.optimizers.get(target)
        if was and now and type(was.optimizer) is type(now.optimizer):
            now.steps = was.steps
            now.optimizer = was.optimizer if was.given == now.given else now.optimizer
            for name in (name for name in was.matrices if name in now.matrices):
                _move(was.matrices[name], now.matrices[name])


def require_same_shape(weights: Weights, is_same: bool) -> None:
    if not is_same:
        raise ValueError(
            f"the model cannot go on training, because {weights.label} would change in shape; "
            "call model.setup(...) to start afresh"
        )


def _move(source: DistMatrix, target: DistMatrix) -> None:
    target.assign(source.to_numpy())

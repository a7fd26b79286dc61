"""Taking in the batch of `train_step`, `gradients` or `predict`: preparing it, and checking it."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from deuteron.data.classes import numbered
from deuteron.data.fingerprints import fingerprint
from deuteron.data.preprocessing import prepared
from deuteron.engine.aims import Aim
from deuteron.engine.feed import Batch
from deuteron.engine.session import Replicas, Session
from deuteron.engine.step import Purpose
from distmat.comm.replicas import digest, digest_of_bytes, require_same
from layers import Layer
from operators.declared.arguments import Argument

_MOST_FORMS = 64
_RATE = Argument("learn_rate", float)

_Use: TypeAlias = tuple[Purpose, tuple[Layer, ...], Aim | None]


class Intake:
    """Prepares a user's batches. Those with the same shapes and dtypes are checked only once."""

    def __init__(self, session: Session) -> None:
        self._session, self._comm = session, session.network.grid.comm
        self._forms: dict[Any, tuple[int, list[str], int]] = {}

    def __call__(
        self,
        batch: Batch,
        data_info: dict[str, Any],
        purpose: Purpose,
        outputs: tuple[Layer, ...],
        aim: Aim | None = None,
    ) -> tuple[Batch, int, Replicas | None]:
        """Return the batch as the layers take it, its size, and what the ranks must agree on."""
        try:
            if data_info or (known := self._forms.get(_form(batch, purpose, outputs, aim))) is None:
                batch, known = self._checked(batch, data_info, (purpose, outputs, aim))
            size, names, total = known
            if size > self._session.batch_size and purpose != "predict":
                raise ValueError(
                    f"the batch has {size} samples, but the model was set up with batch_size="
                    f"{self._session.batch_size}; pass fewer, or set it up for more"
                )
            if self._comm.size == 1:
                return batch, size, None
            for name in names:
                if type(field := batch[name]) is np.ndarray and field.flags.c_contiguous:
                    total = digest_of_bytes(field, total)
                else:
                    total = digest((total, fingerprint(field, rows=1)))
        except Exception as error:
            require_same(self._comm, {}, error)  # the others may have got as far as their step
            raise

        def by_name() -> dict[str, int]:
            return {f"the field {n!r} of the batch": fingerprint(batch[n], rows=1) for n in names}

        return batch, size, (total, by_name)

    def aim(self, objective: str | None, only: Any, learn_rate: Any = None) -> Aim | None:
        """Check the further arguments of `train_step`, and return what they aim at."""
        try:
            if learn_rate is not None and not 0 <= _RATE.convert(learn_rate) < math.inf:
                raise ValueError(f"learn_rate must be finite and ≥ 0, not {learn_rate}")
            return self._session.machinery.aims.find(objective, only)
        except Exception as error:
            require_same(self._comm, {}, error)
            raise

    def _checked(
        self, batch: Batch, data_info: dict[str, Any], use: _Use
    ) -> tuple[Batch, tuple[int, list[str], int]]:
        batch = prepared(batch, data_info, trains=use[0] == "train")
        if "classes" in data_info:
            batch = numbered({"given": batch}, data_info)["given"]
        if (known := self._forms.get(form := _form(batch, *use))) is None:
            size = self._session.count_samples(batch, *use)
            names = [x.data_field for x in self._session.inputs(*use)]
            arrays = (batch[name] for name in names if type(batch[name]) is np.ndarray)
            known = size, names, digest([(array.shape, array.dtype.str) for array in arrays])
            if form is not None and len(self._forms) < _MOST_FORMS:
                self._forms[form] = known
        return batch, known


def _form(batch: Batch, *key: Any) -> tuple[Any, ...] | None:
    """Return all that the checks look at, or None unless the batch is a dict of plain arrays."""
    if type(batch) is not dict:
        return None
    for name, field in batch.items():
        if type(field) is not np.ndarray:
            return None
        key += name, field.shape, field.dtype
    return key

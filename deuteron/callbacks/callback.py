"""The base class of callbacks (`lbann::callback_base`)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from operators.arguments import Declared

if TYPE_CHECKING:
    from deuteron.trainer import Run


class Callback(Declared):
    """Override any of the hooks. Each runs on every rank, so it may communicate."""

    def setup(self, run: Run) -> None:
        """The model is set up, and nothing has run yet."""

    def on_train_begin(self, run: Run) -> None: ...

    def on_epoch_begin(self, run: Run) -> None: ...

    def on_batch_begin(self, run: Run) -> None: ...

    def on_batch_end(self, run: Run) -> None:
        """The weights have been updated."""

    def on_epoch_end(self, run: Run) -> None:
        """`run.epoch` counts this epoch already."""

    def on_validation_begin(self, run: Run) -> None: ...

    def on_validation_end(self, run: Run) -> None: ...

    def on_train_end(self, run: Run) -> None: ...

    def on_test_begin(self, run: Run) -> None: ...

    def on_test_end(self, run: Run) -> None: ...

    def on_batch_evaluate_begin(self, run: Run) -> None:
        """Before each mini-batch of a validation or test."""

    def on_batch_evaluate_end(self, run: Run) -> None: ...

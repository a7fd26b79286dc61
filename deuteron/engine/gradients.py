"""Summing the gradients over ranks, while backprop goes on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from deuteron.engine.buckets import Bucket, Buckets, Gradients, ready
from deuteron.engine.phases import working_on
from layers import Layer, Weights
from layers.weights import Loan


class GradientSums:
    """The sums of one step. Each is posted after the last backward turn of its weights' users.

    With `buckets`, a rank gets only its share of the gradient of replicated weights.
    """

    def __init__(
        self, layers: Sequence[Layer], weights: Sequence[Weights], buckets: Buckets | None
    ) -> None:
        self._bucket_of, self._loans = buckets.of if buckets else {}, loans_of(layers)
        self._trained = [w for w in weights if w.trainable]
        self._last_user = {w: x for x in reversed(layers) for w in x.weights if not w.loans}
        self._unfinished = Counter(self._bucket_of.get(w, w) for w in self._trained)
        self._in_flight: dict[Weights | Bucket, Callable[[], Gradients]] = {}
        self._sharded: Weights | None = None
        self._due: Gradients = {}

    def between(self, layer: Layer) -> None:
        """After any turn but the last, a gradient is a local sum, or a sharded one its share."""
        for proxy in layer.proxies:
            with working_on(layer.name, "backward"):
                proxy.weights.multiply_out()
        for weights in dict.fromkeys(layer.weights):
            if self._last_user.get(weights) is layer:
                keep_share(weights)

    def after(self, layer: Layer) -> None:
        for weights in dict.fromkeys(layer.weights):
            if self._last_user.get(weights) is layer and weights.trainable:
                self._post(weights)

    def postpone(self, layers: Sequence[Layer]) -> None:
        """Keep these layers' products for `catch_up`, so that their error signal can leave first.

        At the end of a pipeline's step, the stage before then starts a third of a turn sooner. A
        recomputed block would have to keep its activations meanwhile, and is left alone.
        """
        for layer in (x for x in layers if x.recompute is None):
            for proxy in layer.proxies:
                proxy.weights.postponed = []

    def catch_up(self, layers: Sequence[Layer]) -> None:
        for layer in reversed(layers):
            for weights in (proxy.weights for proxy in layer.proxies):
                products, weights.postponed = weights.postponed or [], None
                with working_on(layer.name, "backward"):
                    for multiply in products:
                        multiply()
            self.after(layer)

    def complete(self) -> Gradients:
        for loan in (loan for loan in self._loans if loan.trainable):
            with working_on(loan.name, "gradient"):
                loan.repay()
        for weights in (w for w in self._trained if w not in self._last_user):
            self._post(weights)
        for group in list(self._in_flight):
            self._await(group)
        return self._due

    def _post(self, weights: Weights) -> None:
        self._unfinished[group := self._bucket_of.get(weights, weights)] -= 1
        if self._unfinished[group]:
            return
        with working_on(group.name, "gradient"):
            self._in_flight[group] = start_reduction(weights, self._bucket_of.get(weights))
        if weights.is_sharded and group is weights:  # their whole terms must not pile up
            if self._sharded is not None:
                self._await(self._sharded)
            self._sharded = weights

    def _await(self, group: Weights | Bucket) -> None:
        with working_on(group.name, "gradient"):
            self._due |= self._in_flight.pop(group)()


def start_reduction(weights: Weights, bucket: Bucket | None) -> Callable[[], Gradients]:
    is_spread = weights.factors is not None and weights.factors[0].row_comm.size > 1
    if bucket is not None:
        return bucket.start_gathering_factors() if is_spread else bucket.start_reduction()
    if weights.factors and not is_spread:
        return lambda: {weights: lambda: weights.start_reduction()()}
    wait = weights.start_reduction()
    return lambda: ready({weights: wait()})


def keep_share(weights: Weights) -> None:
    if weights.is_sharded and weights.trainable and weights.has_gradient:
        with working_on(weights.name, "gradient"):
            weights.add_gradient(weights.start_reduction()())


def loans_of(layers: Sequence[Layer]) -> list[Loan]:
    held = (proxy.weights for layer in layers for proxy in layer.proxies)
    return list(dict.fromkeys(weights for weights in held if isinstance(weights, Loan)))

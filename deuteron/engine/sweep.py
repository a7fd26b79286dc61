"""A mini-batch's, or a micro-batch's, way through a network: forward, then backward."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from deuteron.engine.aims import Aim, Aims
from deuteron.engine.buckets import Bucket, Buckets, Gradients, ready
from deuteron.engine.delivery import delivered, total_signal
from deuteron.engine.network import Network
from deuteron.engine.passes import Delivery, Source, sources
from deuteron.engine.phases import Phase, working_on
from distmat import DistArray, DistMatrix, entrywise_map
from dnnlib.core.placeholder import Array
from dnnlib.recording.tape import active_recording
from layers import Input, Layer, Weights
from layers.layer import StepContext
from layers.naming import blaming


class Sweep:
    """One pass through the layers that `targets` need. Inside a recording, it is recorded.

    `fed` holds the outputs of the Input layers, for the caller to fill. A callback's recorded hooks
    may read `outputs` and `error_signals` by layer, and replace `gradients` by weights.
    """

    def __init__(
        self,
        network: Network,
        context: StepContext,
        targets: Sequence[Layer],
        aim: Aim | None = None,
    ) -> None:
        self.network, self.context, self.aim = network, context, aim or Aims(network).whole
        self.layers = network.needed_for(targets)
        for layer in (layer for layer in self.layers if layer.objection):
            raise ValueError(layer.objection)
        self.outputs = {layer: layer.new_outputs(context.batch_size) for layer in self.layers}
        self.fed = {x: self.outputs[x][0] for x in self.layers if isinstance(x, Input)}
        self.error_signals: dict[Layer, list[DistMatrix]] = {}
        self.gradients: dict[Weights, DistArray] = {}
        self.surveys: dict[Layer, Any] = {}
        self._due: Gradients = {}
        self._calls: dict[Layer, tuple[Layer, list[DistMatrix]]] = {}  # each with its inputs
        self._delivered: dict[Delivery, Any] = {}
        self._wants_gradient: set[Layer] = set()
        self._blocks: dict[int | None, list[Layer]] = defaultdict(list)  # still to be recomputed
        for layer in self.layers:
            if layer.recompute is not None and layer not in self.fed:
                self._blocks[layer.recompute].append(layer)

    def forward(self) -> None:
        passive = replace(self.context, updates=False)
        for layer in self.layers:
            wanted = [parent in self._wants_gradient for parent in layer.parents]
            is_held = layer in self.aim.held
            if layer.differentiable and (any(wanted) or (layer.learns and not is_held)):
                self._wants_gradient.add(layer)
            self._compute(layer, passive if is_held else self.context, wanted)

    def preview(self, source: Source) -> Any:
        """Compute one output ahead of the forward pass, without any effect on the model."""
        early = Sweep(self.network, replace(self.context, updates=False), [source.layer], self.aim)
        early.outputs |= {layer: self.outputs[layer] for layer in early.fed}
        early.surveys = self.surveys
        early.forward()
        return early.outputs[source.layer][source.output]

    def _compute(
        self, layer: Layer, context: StepContext, wanted: Sequence[bool], phase: Phase = "forward"
    ) -> None:
        with blaming(layer.label), working_on(layer.name, phase):
            call = layer.call(context, wanted, self.surveys.get(layer))
            inputs = list(map(self._deliver, self.network.deliveries[layer]))
            self._calls[layer] = call, inputs
            due = [] if layer in self.fed else self.outputs[layer]
            with _writing(due, "fp_compute", "an output"):
                call.fp_compute(inputs, self.outputs[layer])

    def _deliver(self, delivery: Delivery) -> Any:
        if delivery not in self._delivered:
            (parent, output), form, dtype = delivery
            self._delivered[delivery] = delivered(self.outputs[parent][output], form, dtype)
        return self._delivered[delivery]

    def _recompute(self, last: Layer) -> None:
        """Run a block forward again. Backprop reads the new arrays, so the first can die young."""
        block, self._delivered = self._blocks.pop(last.recompute), {}
        for layer in block[: block.index(last) + 1]:
            self.outputs[layer] = layer.new_outputs(self.context.batch_size)
            first = self._calls[layer][0]
            passive = replace(self.context, updates=False)
            self._compute(layer, passive, first.wants_gradient, "recompute")
            self._calls[layer][0].step = first.step

    def accumulate(self, scales: Sequence[Array]) -> None:
        """Backpropagate any micro-batch but the last. Its gradients stay local sums."""
        signals = self._seeds(scales)
        for layer in reversed(self.layers):
            self._backprop(layer, signals)

    def backward(self, scales: Sequence[Array], buckets: Buckets | None, lazily: bool) -> None:
        """Backpropagate from the objective's terms, with these `scales`, into `gradients`.

        A gradient's sum over ranks is posted after its last user, and awaited at the end. With
        `buckets`, a rank gets only its share of that of replicated weights. `lazily` leaves one
        that is still in its factors so, until `gradient_of` is asked for it.
        """
        signals, bucket_of = self._seeds(scales), buckets.of if buckets else {}
        trained = [w for w in self.network.weights if w.trainable]
        last_user = {w: layer for layer in reversed(self.layers) for w in layer.weights}
        unfinished = Counter(bucket_of.get(w, w) for w in trained)
        in_flight: list[tuple[str, Callable[[], Gradients]]] = []

        def finish(weights: Weights) -> None:
            unfinished[group := bucket_of.get(weights, weights)] -= 1
            if not unfinished[group]:
                with working_on(group.name, "gradient"):
                    in_flight.append(
                        (group.name, _start_reduction(weights, bucket_of.get(weights)))
                    )

        for layer in reversed(self.layers):
            self._backprop(layer, signals)
            for weights in dict.fromkeys(layer.weights):
                if last_user[weights] is layer and weights.trainable:
                    finish(weights)
        for weights in (w for w in trained if w not in last_user):
            finish(weights)
        for name, wait in in_flight:
            with working_on(name, "gradient"):
                self._due |= wait()
        for weights in [w for w in self._due if not (lazily and w.factors)]:
            self.gradients[weights] = self.gradient_of(weights)

    def gradient_of(self, weights: Weights) -> DistArray:
        if weights in self.gradients:
            return self.gradients[weights]
        with working_on(weights.name, "gradient"):
            return self._due[weights]()

    def _seeds(self, scales: Sequence[Array]) -> dict[Source, list[DistMatrix]]:
        """Return the signals that backprop starts from: scale / B for each sample of each term."""
        signals: dict[Source, list[DistMatrix]] = defaultdict(list)
        scale_of = dict(zip(map(id, self.network.terms), scales, strict=True))
        for term in self.aim.terms:
            scale, seed = scale_of[id(term)], self.outputs[term.layer][0].like()
            with working_on("objective", "totals"):
                entrywise_map(lambda c: c / self.context.whole_size, scale, out=seed)
            signals[Source(term.layer, 0)].append(seed)
        return signals

    def _backprop(self, layer: Layer, signals: dict[Source, list[DistMatrix]]) -> None:
        outputs = self.outputs[layer]
        arrived = [signals.pop(Source(layer, k), []) for k in range(len(outputs))]
        if layer not in self._wants_gradient or not any(arrived):
            return
        if layer.recompute in self._blocks and layer not in self.fed:
            self._recompute(layer)
        call, inputs = self._calls[layer]
        with blaming(layer.label), working_on(layer.name, "backward"):
            output_grads: list[Any] = list(map(total_signal, arrived, outputs))
            input_grads = [x.like() for x in inputs]
            due = self.error_signals[layer] = list(
                itertools.compress(input_grads, call.wants_gradient)
            )
            with _writing(due, "bp_compute", "the gradient of an input"):
                call.bp_compute(inputs, output_grads, input_grads)
            for weights in (w for w in layer.weights if w.trainable and not w.has_gradient):
                raise ValueError(
                    f"bp_compute gives the {weights.label} no gradient; call their add_gradient, "
                    "or declare them with trainable=False"
                )
        wanting = itertools.compress(sources(layer), call.wants_gradient)
        for source, gradient in zip(wanting, due, strict=True):
            signals[source].append(gradient)

    def with_penalty(self, weights: Weights, gradient: DistArray) -> DistArray:
        """The gradient, with that of the objective's L2 terms added."""
        if (scale := self.aim.l2_scales.get(weights)) is None:
            return gradient
        total = gradient.like()
        own = weights.share if gradient.layout == weights.share.layout else weights.values
        entrywise_map(lambda g, w: g + scale * w, gradient, own, out=total)
        return total


def _start_reduction(weights: Weights, bucket: Bucket | None) -> Callable[[], Gradients]:
    is_spread = weights.factors is not None and weights.factors[0].row_comm.size > 1
    if bucket is not None:
        return bucket.start_gathering_factors() if is_spread else bucket.start_reduction()
    if weights.factors and not is_spread:
        return lambda: {weights: lambda: weights.start_reduction()()}
    wait = weights.start_reduction()
    return lambda: ready({weights: wait()})


@contextlib.contextmanager
def _writing(matrices: Sequence[DistMatrix], method: str, what: str) -> Iterator[None]:
    """Refuse a recorded block that would leave old memory in one of these, or compute with it."""
    recording = active_recording()
    first = len(recording.calls) if recording else 0
    yield
    if recording is None:
        return
    for local in (m.local for m in matrices if m.local.size):
        unwritten = local.nbytes
        for call in recording.calls[first:]:
            read = [getattr(x, "buffer", None) for x in call.arguments.get("operands", ())]
            if unwritten == local.nbytes and local.buffer in read:
                raise ValueError(f"{method} reads {what} before it writes it; it has no values yet")
            unwritten -= sum(x.nbytes for x in call.written() if x.buffer is local.buffer)
        if unwritten > 0:
            raise ValueError(
                f"{method} leaves entries of {what} unwritten; write into the matrices it is "
                "given, as with out=, and give a kernel their .local arrays"
            )

"""`Model.summary`: a model's shapes, weights and layouts as one table."""

from __future__ import annotations

import math

from deuteron.runtime.model import BaseModel
from deuteron.runtime.setup import new_network
from deuteron.tables import Table, as_text, times
from distmat import Grid
from dnnlib import get_backend
from layers import Weights
from layers.layer import form_name


def print_summary(model: BaseModel) -> None:
    """Print a row for each layer and for each of its weights, on the first rank alone."""
    if model.is_set_up:
        network = model.current_session().network
    else:
        network = new_network(model, {}, "float32", get_backend("numpy"), Grid.tall())
    rows, counts = [], dict[Weights, int]()
    for layer in network.layers:
        forms = dict.fromkeys(
            form_name(layer.output_form(k)) for k in range(len(layer.output_dims))
        )
        shapes = ", ".join(map(times, layer.output_dims))
        rows.append([layer.name, type(layer).__name__, shapes, ", ".join(forms), ""])
        for w in layer.weights:
            kind = "shared" if w in counts else "weights" if w.trainable else "not trained"
            entries = "" if w in counts else f"{counts.setdefault(w, math.prod(w.shape.dims)):,}"
            rows.append([f"  {w.name}", kind, times(w.shape.dims), w.dist_name, entries])
    grid, trained = network.grid, sum(n for w, n in counts.items() if w.trainable)
    title = f"{model.name} on a {grid.height}x{grid.width} grid. Shapes are those of one sample."
    total = f"{sum(counts.values()):,} entries of weights, of which {trained:,} are trained"
    if grid.rank == 0:
        header = "name", "type", "shape", "layout", "entries"
        print(as_text([Table(title, header, rows), Table(total)]))

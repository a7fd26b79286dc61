"""Bringing a picture to a model's size, and varying it at random for training.

The draws come from `random`, which `Samples` seeds for each sample and epoch.
"""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from deuteron.data.images.decoding import decoded
from layers.naming import as_list
from operators.declared.arguments import unknown

if TYPE_CHECKING:
    from PIL.Image import Image

STRENGTHS = {"crop": 0.5, "flip": 0.5, "vflip": 0.5, "shift": 0.125, "rotate": 15.0, "color": 0.2}
"""Each augmentation, with its default strength."""

_MOST_STRETCH = math.log(4 / 3)  # of a crop


@dataclass(frozen=True)
class Augmentation:
    """The `strengths` of the augmentations in use, and any functions of a Pillow image."""

    strengths: dict[str, float] = field(default_factory=dict)
    functions: tuple[Callable[[Image], Image], ...] = ()

    @classmethod
    def of(cls, given: Any) -> Augmentation:
        """Read names such as "flip" or "rotate=30", a dict of strengths, or functions."""
        entries = [f"{k}={v}" for k, v in given.items()] if isinstance(given, Mapping) else given
        entries = as_list(entries)
        words = " ".join(str(x) for x in entries if not callable(x)).replace(",", " ").split()
        return cls(dict(map(_strength, words)), tuple(filter(callable, entries)))

    def __bool__(self) -> bool:
        return bool(self.strengths or self.functions)

    def pixels(self, source: Any, dims: list[int]) -> NDArray[Any]:
        """Read one image as an array of these dims, with entries from 0 to 255."""
        import PIL.Image

        channels, height, width = dims
        sharp_enough = round(2 * max(height, width) / math.sqrt(self.strengths.get("crop", 1)))
        image = decoded(source, channels, None if self.functions else sharp_enough)
        for function in self.functions:
            if not isinstance(image := function(image), PIL.Image.Image):
                raise TypeError(
                    f"the augmentation {function!r} must return a Pillow image, not a "
                    f"{type(image).__name__}; leave ToTensor and Normalize out"
                )
        if image.mode != "F":
            image = image.convert("L" if channels == 1 else "RGB")
        smoothly = PIL.Image.Resampling.BILINEAR
        image = image.resize((width, height), smoothly, self._box(*image.size, width / height))
        if "rotate" in self.strengths or "shift" in self.strengths:
            shift = round(width * self._draw("shift")), round(height * self._draw("shift"))
            image = image.rotate(self._draw("rotate"), smoothly, translate=shift)
        array = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1)
        for name, axis in ("vflip", 1), ("flip", 2):
            if name in self.strengths and random.random() < self.strengths[name]:
                array = np.flip(array, axis)
        return np.broadcast_to(self._recolored(array) if "color" in self.strengths else array, dims)

    def _box(self, width: int, height: int, aspect: float) -> tuple[float, float, float, float]:
        """Choose the part to keep: the largest in the middle with that aspect, or a random crop."""
        area, across, down = 1.0, 0.5, 0.5
        if "crop" in self.strengths:
            aspect *= math.exp(random.uniform(-_MOST_STRETCH, _MOST_STRETCH))
            area = random.uniform(self.strengths["crop"], 1)
            across, down = random.random(), random.random()
        w, h = (
            math.sqrt(area) * x for x in (min(width, height * aspect), min(height, width / aspect))
        )
        left, top = across * (width - w), down * (height - h)
        return left, top, min(left + w, width), min(top + h, height)

    def _recolored(self, array: NDArray[Any]) -> NDArray[Any]:
        """Change the brightness, the contrast and the saturation, each by a factor of its own."""
        array = array * (1 + self._draw("color"))
        for axis in None, 0:
            array += self._draw("color") * (array - array.mean(axis))
        return np.asarray(array.clip(0, 255))

    def _draw(self, name: str) -> float:
        return self.strengths.get(name, 0.0) * random.uniform(-1, 1)


def _strength(word: str) -> tuple[str, float]:
    name, _, given = word.partition("=")
    if name not in STRENGTHS:
        raise ValueError(unknown("augmentation", name, STRENGTHS))
    most = 180 if name == "rotate" else 1
    with contextlib.suppress(ValueError):
        if 0 < (strength := float(given or STRENGTHS[name])) <= most:
            return name, strength
    raise ValueError(f"the strength of {name} must be above 0 and at most {most}, not {given!r}")

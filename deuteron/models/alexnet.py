"""AlexNet (Krizhevsky et al., 2012), as one tower: no convolution is split into groups."""

from __future__ import annotations

import layers
from deuteron.models.classifier import ImageModule
from deuteron.modules import Convolution2dModule, FullyConnectedModule
from layers import Layer, Relu


class AlexNet(ImageModule, prefix="alexnet_module"):
    """Five convolutions, then three fully-connected layers with dropout between. For ImageNet::

        [3, 224, 224] → [96, 26, 26] → [256, 12, 12] → [256, 5, 5] → [4096] → [output_size]

    Images must be at least 67×67.
    """

    def __init__(self, output_size: int, name: str | None = None) -> None:
        super().__init__(name)

        def conv(part: str, channels: int, size: int, **geometry: int) -> Convolution2dModule:
            name = f"{self.name}_{part}"
            return Convolution2dModule(channels, size, activation=Relu, name=name, **geometry)

        self.conv1 = conv("conv1", 96, 11, stride=4)
        self.conv2 = conv("conv2", 256, 5, padding=2)
        self.conv3 = conv("conv3", 384, 3, padding=1)
        self.conv4 = conv("conv4", 384, 3, padding=1)
        self.conv5 = conv("conv5", 256, 3, padding=1)
        self.fc6 = FullyConnectedModule(4096, activation=Relu, name=f"{self.name}_fc6")
        self.fc7 = FullyConnectedModule(4096, activation=Relu, name=f"{self.name}_fc7")
        self.fc8 = FullyConnectedModule(output_size, name=f"{self.name}_fc8")

    def forward(self, x: Layer) -> Layer:
        self.instance += 1
        x = self._max_pool(self._normalize(self.conv1(x), "norm1"), "pool1", size=3)
        x = self._max_pool(self._normalize(self.conv2(x), "norm2"), "pool2", size=3)
        x = self._max_pool(self.conv5(self.conv4(self.conv3(x))), "pool5", size=3)
        x = layers.Dropout(self.fc6(x), keep_prob=0.5, name=self._name_of("drop6"))
        x = layers.Dropout(self.fc7(x), keep_prob=0.5, name=self._name_of("drop7"))
        return self.fc8(x)

    def _normalize(self, x: Layer, part: str) -> Layer:
        return layers.LocalResponseNormalization(
            x, window_width=5, lrn_alpha=1e-4, lrn_beta=0.75, lrn_k=2, name=self._name_of(part)
        )

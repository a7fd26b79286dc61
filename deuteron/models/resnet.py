"""Residual networks (He et al., 2016).

Three options recur. `zero_init_residual` starts the last batch-norm scale of each block at 0, so
that the block starts as its shortcut. `width` multiplies the channels inside the blocks.
`bn_statistics_group_size` is the number of ranks that pool their batch-norm statistics; 0 or less
means all, which is the default and makes the results independent of the number of ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import ClassVar

import layers
from deuteron.models.classifier import ImageModule
from deuteron.modules import Convolution2dModule, FullyConnectedModule
from deuteron.modules.building import Builder
from layers import Layer
from operators.declared.arguments import checked_count

GLOBAL = -1
"""The `bn_statistics_group_size` that stands for all ranks."""


class ConvBNRelu(ImageModule, prefix="convbnrelu"):
    """A convolution without bias, batch normalization and, if `relu`, a ReLU.

    The weights are `<name>_conv_kernel`, `<name>_bn_scale` and `<name>_bn_bias`. Repeated calls
    share these, but each keeps running statistics of its own.
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: int,
        stride: int,
        padding: int,
        bn_zero_init: bool = False,
        bn_statistics_group_size: int = GLOBAL,
        relu: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.conv = Convolution2dModule(
            out_channels, kernel_size, stride, padding, bias=False, name=f"{self.name}_conv"
        )
        initial = {"scale": 0.0 if bn_zero_init else 1.0, "bias": 0.0}
        self.bn_weights = [
            layers.Weights(layers.ConstantInitializer(value=value), name=f"{self.name}_bn_{role}")
            for role, value in initial.items()
        ]
        self.bn_statistics_group_size, self.relu = bn_statistics_group_size, relu

    def forward(self, x: Layer) -> Layer:
        self.instance += 1
        y = layers.BatchNormalization(
            self.conv(x),
            weights=self.bn_weights,
            statistics_group_size=self.bn_statistics_group_size or GLOBAL,
            name=self._name_of("bn"),
        )
        return layers.Relu(y, name=self._name_of("relu")) if self.relu else y


class _Block(ImageModule, prefix="resnet_block"):
    """y = relu(shortcut(x) + residual(x)). With `downsample`, both have stride 2.

    The shortcut, `branch1`, is a 1×1 convolution if the dims change, and else None: the identity.
    """

    out_channels: int
    branch2a: ConvBNRelu
    branch2b: ConvBNRelu
    branch2c: ConvBNRelu | None = None

    def __init__(
        self,
        in_channels: int,
        mid_channels: int,
        downsample: bool,
        zero_init_residual: bool = True,
        bn_statistics_group_size: int = GLOBAL,
        name: str | None = None,
        width: float = 1,
    ) -> None:
        super().__init__(name)
        self.bn_statistics_group_size, stride = bn_statistics_group_size, 2 if downsample else 1
        with self._checking():
            if (widened := int(mid_channels * width)) < 1:
                raise ValueError(f"width={width} leaves none of {mid_channels} channels; raise it")
        self._make_residual(mid_channels, widened, stride, zero_init_residual)
        self.branch1 = None
        if downsample or in_channels != self.out_channels:
            self.branch1 = self._unit("branch1", self.out_channels, 1, stride, relu=False)

    def forward(self, x: Layer) -> Layer:
        self.instance += 1
        shortcut = self.branch1(x) if self.branch1 else x
        residual = self.branch2b(self.branch2a(x))
        residual = self.branch2c(residual) if self.branch2c else residual
        y = Builder().Add(shortcut, residual, name=self._name_of("sum"))
        return layers.Relu(y, name=self._name_of("relu"))

    def _make_residual(self, channels: int, widened: int, stride: int, zero: bool) -> None:
        """Set `out_channels`, and make the units of the residual."""
        raise NotImplementedError

    def _unit(
        self,
        part: str,
        channels: int,
        size: int,
        stride: int = 1,
        zero: bool = False,
        relu: bool = True,
    ) -> ConvBNRelu:
        group, name = self.bn_statistics_group_size, f"{self.name}_{part}"
        return ConvBNRelu(channels, size, stride, size // 2, zero, group, relu, name)


class BasicBlock(_Block):
    """The block of ResNet-18 and -34: two 3×3 convolutions to ⌊width·mid_channels⌋ channels."""

    def _make_residual(self, channels: int, widened: int, stride: int, zero: bool) -> None:
        self.out_channels = widened
        self.branch2a = self._unit("branch2a", widened, 3, stride)
        self.branch2b = self._unit("branch2b", widened, 3, zero=zero, relu=False)


class BottleneckBlock(_Block):
    """The block of ResNet-50 and deeper: 1×1, 3×3 and 1×1 convolutions.

    The first two give ⌊width·mid_channels⌋ channels, and the last 4·mid_channels whatever the
    width. The 3×3 convolution has the stride, as in torchvision.
    """

    def _make_residual(self, channels: int, widened: int, stride: int, zero: bool) -> None:
        self.out_channels = 4 * channels
        self.branch2a = self._unit("branch2a", widened, 1)
        self.branch2b = self._unit("branch2b", widened, 3, stride)
        self.branch2c = self._unit("branch2c", self.out_channels, 1, zero=zero, relu=False)


class ResNet(ImageModule, prefix="resnet_module"):
    """A 7×7 convolution and max pooling, stages of blocks, each channel's mean, and a product.

    Stage s has `layer_sizes[s]` blocks with `layer_channels[s]` as their `mid_channels`. The
    first convolution, the pooling and every stage but the first each halve the height and width.
    Block i of stage s is `<name>_layer<s>_block<i>`. The last product, `<name>_fc`, has no bias.
    """

    def __init__(
        self,
        block: Callable[..., _Block],
        output_size: int,
        layer_sizes: Iterable[int],
        layer_channels: Iterable[int],
        zero_init_residual: bool = True,
        bn_statistics_group_size: int = GLOBAL,
        name: str | None = None,
        width: float = 1,
    ) -> None:
        super().__init__(name)
        with self._checking():
            stages = _stages(layer_sizes, layer_channels)
        group, channels = bn_statistics_group_size, stages[0][1]
        self.conv1 = ConvBNRelu(channels, 7, 2, 3, False, group, True, f"{self.name}_conv1")
        self.blocks: list[_Block] = []
        for stage, (count, mid) in enumerate(stages):
            for index in range(count):
                name, downsample = f"{self.name}_layer{stage}_block{index}", stage > 0 and not index
                self.blocks.append(
                    block(channels, mid, downsample, zero_init_residual, group, name, width=width)
                )
                channels = self.blocks[-1].out_channels
        self.fc = FullyConnectedModule(output_size, bias=False, name=f"{self.name}_fc")

    def forward(self, x: Layer) -> Layer:
        self.instance += 1
        x = self._max_pool(self.conv1(x), "pool1", size=3, padding=1)
        for block in self.blocks:
            x = block(x)
        return self.fc(layers.ChannelwiseMean(x, name=self._name_of("avgpool")))


class _PublishedResNet(ResNet):
    """Four stages, with 64, 128, 256 and 512 as their `mid_channels`."""

    _block: ClassVar[type[_Block]]
    _sizes: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        output_size: int,
        zero_init_residual: bool = True,
        bn_statistics_group_size: int = GLOBAL,
        name: str | None = None,
        width: float = 1,
    ) -> None:
        options = zero_init_residual, bn_statistics_group_size, name, width
        super().__init__(self._block, output_size, self._sizes, (64, 128, 256, 512), *options)


class ResNet18(_PublishedResNet, prefix="resnet18_module"):
    _block, _sizes = BasicBlock, (2, 2, 2, 2)


class ResNet34(_PublishedResNet, prefix="resnet34_module"):
    _block, _sizes = BasicBlock, (3, 4, 6, 3)


class ResNet50(_PublishedResNet, prefix="resnet50_module"):
    _block, _sizes = BottleneckBlock, (3, 4, 6, 3)


class ResNet101(_PublishedResNet, prefix="resnet101_module"):
    _block, _sizes = BottleneckBlock, (3, 4, 23, 3)


class ResNet152(_PublishedResNet, prefix="resnet152_module"):
    _block, _sizes = BottleneckBlock, (3, 8, 36, 3)


def _stages(layer_sizes: Iterable[int], layer_channels: Iterable[int]) -> list[tuple[int, int]]:
    sizes = [checked_count("each of layer_sizes", n, least=0) for n in layer_sizes]
    channels = [checked_count("each of layer_channels", n, least=1) for n in layer_channels]
    if not sizes or len(sizes) != len(channels):
        raise ValueError(
            f"it has {len(sizes)} layer_sizes and {len(channels)} layer_channels; give one of "
            "each for every stage"
        )
    return list(zip(sizes, channels, strict=True))

"""Wide residual networks (Zagoruyko and Komodakis, 2016)."""

from __future__ import annotations

from deuteron.models.resnet import GLOBAL, ResNet50


class WideResNet50_2(ResNet50, prefix="wide_resnet50_module"):
    """ResNet-50 with twice the channels inside each block, and the same between blocks."""

    def __init__(
        self,
        output_size: int,
        zero_init_residual: bool = True,
        bn_statistics_group_size: int = GLOBAL,
        name: str | None = None,
    ) -> None:
        super().__init__(output_size, zero_init_residual, bn_statistics_group_size, name, width=2)

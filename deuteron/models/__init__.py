"""Well-known image classifiers, as modules (`lbann.models`).

Each maps an image [C, H, W] to `output_size` scores, with no softmax. Reading order: `lenet`,
`alexnet`, `resnet`, `wide_resnet`.
"""

from deuteron.models.alexnet import AlexNet
from deuteron.models.lenet import LeNet
from deuteron.models.resnet import ResNet, ResNet18, ResNet34, ResNet50, ResNet101, ResNet152
from deuteron.models.wide_resnet import WideResNet50_2

__all__ = [
    "AlexNet",
    "LeNet",
    "ResNet",
    "ResNet18",
    "ResNet34",
    "ResNet50",
    "ResNet101",
    "ResNet152",
    "WideResNet50_2",
]

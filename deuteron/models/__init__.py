"""Well-known models (`lbann.models`).

The image classifiers are modules that map [C, H, W] to `output_size` scores, with no softmax:
`lenet`, `alexnet`, `resnet`, `wide_resnet`. `transformer` makes a whole Model of a pretrained
GPT-2, whose files `hub` finds, and `export` writes it back.
"""

from deuteron.models.alexnet import AlexNet
from deuteron.models.export import export_gpt2
from deuteron.models.lenet import LeNet
from deuteron.models.resnet import ResNet, ResNet18, ResNet34, ResNet50, ResNet101, ResNet152
from deuteron.models.transformer import gpt2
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
    "export_gpt2",
    "gpt2",
]

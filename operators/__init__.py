"""What is the function, and its derivative? Stateless entry-wise operators.

Reading order: `common` and `operator`, then a file of operators, such as `binary_with_constant`.
`declared` has the arguments that layers, optimizers and callbacks declare too, and makes protobuf
messages of them. With those, `proto` stores operators and `family` all the others.
"""

from dnnlib import fn
from operators.activations import *  # noqa: F403
from operators.binary import *  # noqa: F403
from operators.binary_with_constant import *  # noqa: F403
from operators.common import (
    apply_binary_backprop_operator,
    apply_ternary_backprop_operator,
    entrywise_zip_into,
)
from operators.declared.datatype import DataType
from operators.logic import *  # noqa: F403
from operators.losses import *  # noqa: F403
from operators.operator import BackpropRequirements, Operator
from operators.trigonometry import *  # noqa: F403
from operators.unary import *  # noqa: F403

__all__ = [
    "BackpropRequirements",
    "DataType",
    "Operator",
    "apply_binary_backprop_operator",
    "apply_ternary_backprop_operator",
    "entrywise_zip_into",
    "fn",
]
__all__.extend(Operator.registry)  # which so far holds just the built-in operators

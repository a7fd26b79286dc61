"""What is the function, and its derivative? Stateless entry-wise operators.

Reading order: `operator`, then `arguments`, which layers, optimizers and callbacks share.
"""

from dnnlib import fn
from operators.datatype import DataType
from operators.operator import Operator

__all__ = ["DataType", "Operator", "fn"]

"""Running an exported model in ONNX Runtime."""

import onnx
import onnxruntime

NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


def opened(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def dtypes(values):
    """The dtype of each of a session's inputs or outputs, by name."""
    kinds = {x.name: x.type[len("tensor(") : -1] for x in values}
    return {name: NUMPY_NAMES.get(kind, kind) for name, kind in kinds.items()}


def served(path, batch):
    """The file's outputs by name, for the fields of the batch that it takes."""
    session = opened(path)
    feed = {name: batch[name].astype(kind) for name, kind in dtypes(session.get_inputs()).items()}
    return dict(zip(dtypes(session.get_outputs()), session.run(None, feed), strict=True))

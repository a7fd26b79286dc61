"""`python -m tests.gpu.cudnn_header INCLUDE_FOLDER`: our bindings against cuDNN's own headers."""

import re
import sys
from pathlib import Path

from dnnlib.cudnn.library import CONSTANTS, SIGNATURES, Performance


def letter(parameter):
    is_handle = re.search(r"Handle_t|Descriptor_t|cudaStream_t", parameter)
    return (
        "p"
        if is_handle or "*" in parameter or "[" in parameter
        else "z"
        if "size_t" in parameter
        else "i"
    )


def check(folder):
    text = "".join(Path(folder, f"cudnn_{part}.h").read_text() for part in ("graph", "ops", "cnn"))
    text = re.sub(r"/\*.*?\*/|//[^\n]*|CUDNN_DEPRECATED\w*", "", text, flags=re.DOTALL)
    for name, letters in SIGNATURES.items():
        parameters = re.search(rf"cudnnStatus_t CUDNNWINAPI\s+cudnn{name}\s*\(([^)]*)\)", text)[1]
        assert "".join(map(letter, parameters.split(","))) == letters, name
    for name, value in CONSTANTS.items():
        assert int(re.search(rf"\bCUDNN_{name}\s*=\s*(\d+)", text)[1]) == value, name
    for way in "Fwd", "BwdData", "BwdFilter":
        fields = re.search(rf"\{{([^{{}}]*)\}}\s*cudnnConvolution{way}AlgoPerf_t", text)[1]
        assert re.findall(r"(\w+)(?:\[3\])?;", fields) == [name for name, _ in Performance._fields_]
    return f"{len(SIGNATURES)} functions, {len(CONSTANTS)} constants and 3 structures agree"


if __name__ == "__main__":
    print(check(sys.argv[1]))

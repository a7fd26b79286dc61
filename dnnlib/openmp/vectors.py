"""Writing vector instructions by hand, for kernels that must keep many vectors in registers."""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import cgutils

_CHOSEN = numba.config.CPU_FEATURES  # empty, and not None, under NUMBA_CPU_NAME=generic
FEATURES = set((llvm.get_host_cpu_features().flatten() if _CHOSEN is None else _CHOSEN).split(","))

REGISTER = 64 if "+avx512f" in FEATURES else 32 if "+avx2" in FEATURES else 16
"""The bytes in a vector register."""

I32, I64 = ir.IntType(32), ir.IntType(64)


class Vectors:
    """A writer of LLVM's instructions on whole vectors, at plain addresses."""

    def __init__(self, builder: Any, real: Any, nbytes: int) -> None:
        self.builder, self.real = builder, real
        self.lanes = nbytes // (4 if real == ir.FloatType() else 8)
        self.type = ir.VectorType(real, self.lanes)

    def at(self, base: Any, count: Any, step: Any = 1) -> Any:
        count, step = (I64(n) if isinstance(n, int) else n for n in (count, step))
        return self.builder.add(base, self.builder.mul(count, step))

    def load(self, address: Any, kind: Any = None) -> Any:
        pointer = self.builder.inttoptr(address, (kind or self.type).as_pointer())
        return self.builder.load(pointer, align=1)

    def store(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.builder.inttoptr(address, self.type.as_pointer()), align=1)

    def shuffle(self, x: Any, y: Any, order: list[int]) -> Any:
        return self.builder.shuffle_vector(x, y, ir.VectorType(I32, self.lanes)(order))

    def broadcast(self, address: Any) -> Any:
        return self.splat(self.load(address, self.real))

    def splat(self, number: Any) -> Any:
        one = self.builder.insert_element(self.type(None), number, I32(0))
        return self.shuffle(one, one, [0] * self.lanes)

    def fma(self, x: Any, y: Any, z: Any) -> Any:
        name = f"llvm.fmuladd.v{self.lanes}{self.real.intrinsic_name}"
        return self._call(name, self.type, x, y, z)

    def prefetch(self, address: Any, cache: int) -> None:
        pointer = self.builder.inttoptr(address, ir.IntType(8).as_pointer())
        self._call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - cache), I32(1))

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [x.type for x in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

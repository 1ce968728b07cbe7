"""Treating denormal numbers as zero while a step runs.

A dead unit's momentum and a confident model's gradients decay into denormals, which many x86 CPUs handle
tens of times slower. ONNX Runtime's own switch reaches only its workers and the thread that opened the
process's first session, which it then changes for good. So we set and restore the calling thread's flags.
"""

import platform
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from moniqua._util.jit import kernel

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLUSH = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero bits


class FlushedDenormals:
    """A context for one thread. It does nothing on ARM, where denormals run at full speed."""

    def __enter__(self) -> None:
        self._saved = _swap_flags(_FLUSH) if _X86 else 0

    def __exit__(self, *_: object) -> None:
        if _X86:
            _swap_flags(self._saved)


@kernel
def _swap_flags(flags: int) -> int:
    """Set the two bits as they are in `flags`, and return the register as it was."""
    before: int = _control_register("stmxcsr", 0)
    _control_register("ldmxcsr", before & ~_FLUSH | flags & _FLUSH)
    return before


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _control_register(_typing: Any, instruction: Any, value: Any) -> Any:
    """Run an instruction that loads or stores MXCSR on a slot that holds `value`. Returns the slot."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        slot = cgutils.alloca_once_value(builder, arguments[1])
        pointer = builder.bitcast(slot, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type])
        name = f"llvm.x86.sse.{instruction.literal_value}"
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [pointer])
        return builder.load(slot)

    return types.uint32(instruction, types.uint32), generate

"""The dispatch mode."""

from typing import Any

import torch

from .._flags import allows_tf32
from .._torch_private import TorchDispatchMode
from ._rounding import to_tf32

aten = torch.ops.aten
_TABLE = {
    aten.mm: ("matmul", (0, 1)),
    aten.bmm: ("matmul", (0, 1)),
    aten.addmm: ("matmul", (1, 2)),
    aten.baddbmm: ("matmul", (1, 2)),
    aten.convolution: ("conv", (0, 1)),
    aten.convolution_backward: ("conv", (0, 1, 2)),
}


class Emulator(TorchDispatchMode):
    def __init__(self, rounding: str) -> None:
        super().__init__()
        self.rounding = rounding

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if entry := _TABLE.get(func.overloadpacket):
            if allows_tf32(entry[0]):
                args = [to_tf32(a, self.rounding) if i in entry[1] else a for i, a in enumerate(args)]
        elif torch._C._dispatch_has_kernel(func.name()) and func.has_kernel_for_dispatch_key(_KEY):
            with self:
                return func._op_dk(_KEY, *args, **kwargs)
        return func(*args, **kwargs)


_KEY = torch._C.DispatchKey.CompositeImplicitAutograd

"""The memory statistics and the limit in ``torch.cuda``, read from the allocator in ``native/memory.cpp``."""

import ctypes

import torch

from .activation import native
from .device import PROPERTIES

TOTAL = PROPERTIES.total_memory


class Ledger(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("limit", "allocated", "peak_allocated", "reserved", "peak_reserved"),
            *("allocations", "failures", "until_failure"),
        )
    )


ledger = Ledger.from_address(native().memory_ledger())


class PlantedFailure:
    """While it is entered, the n-th allocation fails."""

    def __init__(self, n: int) -> None:
        if n < 1:
            raise ValueError(f"Allocations count from 1, not from {n}.")
        self._n, self._fired = n, False

    @property
    def fired(self) -> bool:
        return ledger.until_failure == 0 if self._fired is None else self._fired

    def __enter__(self) -> "PlantedFailure":
        ledger.until_failure, self._fired = self._n, None
        return self

    def __exit__(self, *error: object) -> None:
        self._fired = self.fired
        ledger.until_failure = 0


def install() -> None:
    ledger.limit = TOTAL
    vars(torch._C).update(
        _cuda_setMemoryFraction=lambda fraction, device: setattr(ledger, "limit", int(fraction * TOTAL)),
        _cuda_getMemoryFraction=lambda device: ledger.limit / TOTAL,
        _cuda_emptyCache=lambda: setattr(ledger, "reserved", ledger.allocated),
        _cuda_memoryStats=_statistics,
        _cuda_resetPeakMemoryStats=_reset_peaks,
        _cuda_getAllocatorBackend=lambda: "native",
    )
    torch.cuda._cudart.cudaMemGetInfo = lambda device: (TOTAL - ledger.reserved, TOTAL)
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage


def _statistics(device: int) -> dict:
    allocated = {"all": {"current": ledger.allocated, "peak": ledger.peak_allocated}}
    return {
        "allocated_bytes": allocated,
        "active_bytes": allocated,
        "reserved_bytes": {"all": {"current": ledger.reserved, "peak": ledger.peak_reserved}},
        "allocation": {"all": {"allocated": ledger.allocations}},
        "num_ooms": ledger.failures,
        "num_alloc_retries": ledger.failures,
    }


def _reset_peaks(device: int) -> None:
    ledger.peak_allocated, ledger.peak_reserved = ledger.allocated, ledger.reserved


def _new_storage(cls: type, *args: object, device: object = None, **kwargs: object) -> torch.UntypedStorage:
    """Loading and deep copies make storages like this, which a CPU build refuses for CUDA."""
    if device is None:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    if torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, device=device, **kwargs)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    """FSDP frees parameters like this, which a CPU build refuses for CUDA."""
    if storage.device.type != "cuda" or not storage.resizable():
        return torch._C.StorageBase.resize_(storage, size)
    if not native().try_resize_storage(storage._cdata, size):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
    return storage

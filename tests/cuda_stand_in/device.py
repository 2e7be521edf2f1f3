"""The device as ``torch.cuda`` describes it. torch's own Python runs on top, lazy initialisation included."""

from types import SimpleNamespace

import torch

PROPERTIES = SimpleNamespace(
    name="CUDA stand-in",
    major=8,
    minor=0,
    total_memory=16 * 2**30,
    multi_processor_count=1,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    is_integrated=False,
    gcnArchName="CUDA stand-in",
    uuid="00000000-0000-0000-0000-000000000000",
)


def install() -> None:
    default_generator = torch.ops.cuda_stand_in.default_generator()
    default_generator.seed()

    def initialise() -> None:
        torch.cuda.default_generators = (default_generator,)

    vars(torch._C).update(
        _cuda_init=initialise,
        _cuda_getDeviceCount=lambda: 1,
        _cuda_getDevice=lambda: 0,
        _cuda_setDevice=_select,
        _cuda_getArchFlags=lambda: "sm_80",
        _cuda_clearCublasWorkspaces=lambda: None,
    )
    vars(torch.cuda).update(
        _cudart=SimpleNamespace(),
        _device_count_nvml=lambda: 1,
        _get_device_properties=lambda index: PROPERTIES,
        _exchange_device=lambda index: _select(index),  # Dynamo wants two distinct functions.
        _maybe_exchange_device=lambda index: _select(index),
        is_bf16_supported=lambda including_emulation=True: True,
    )


def _select(index: int) -> int:
    if index < 0:
        return -1
    if index > 0:
        raise RuntimeError("CUDA error: invalid device ordinal")
    torch.cuda.init()
    return 0

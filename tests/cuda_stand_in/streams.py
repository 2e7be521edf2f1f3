"""The streams and events of ``torch.cuda``, made from torch's generic ones, which reach ``native/queue.cpp``."""

import time

import torch

from .activation import native


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **identity) if identity else super().__new__(cls, "cuda", priority=priority)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event) -> None:
        """Nothing to do, since all streams share one queue."""

    def wait_stream(self, stream) -> None:
        """Nothing to do, since all streams share one queue."""

    @property
    def cuda_stream(self) -> int:
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream=None) -> None:
        super().record(stream)
        self._time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._time - self._time)


def install() -> None:
    for module in (torch.cuda, torch.cuda.streams):
        module.Stream, module.Event = Stream, Event
    default = (0, 0, int(torch._C._autograd.DeviceType.CUDA))
    vars(torch._C).update(
        _cuda_getDefaultStream=lambda index: default,
        _cuda_getCurrentStream=lambda index: _identity(torch.accelerator.current_stream()),
        _cuda_getCurrentRawStream=lambda index: torch.accelerator.current_stream().stream_id,
        _cuda_setStream=lambda **identity: torch.accelerator.set_stream(torch.Stream(**identity)),
        _cuda_synchronize=torch.accelerator.synchronize,
        _cuda_sleep=lambda cycles: native().queue_work(),
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False


def _identity(stream: torch.Stream) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type

"""A stand-in for two GPUs: each thread's current device and streams, and what waits for what.

Tensors stay on the CPU. It notes where each would be, and which stream's work would fill it.
"""

import contextlib
import threading

import torch
from torch.utils.weak import WeakIdKeyDictionary


class Stream:
    def __init__(self, device):
        self.device, self.work, self.has_awaited = torch.device(device), 0, {}

    def enqueue(self):
        self.work += 1
        return Event(self)

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        for stream, work in event.covers.items():
            self.has_awaited[stream] = max(self.has_awaited.get(stream, 0), work)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def comes_after(self, event):
        return event.stream is self or self.has_awaited.get(event.stream, 0) >= event.work


class Event:
    def __init__(self, stream):
        self.stream, self.work = stream, stream.work
        self.covers = stream.has_awaited | {stream: stream.work}


class StandIn(threading.local):
    def __init__(self, defaults, filled_by, recorded_on, contexts):
        self.contexts = contexts  # the GPUs that have one. Leaving `device` opens none
        self.defaults, self.filled_by, self.recorded_on = defaults, filled_by, recorded_on
        self.gpu, self.streams = 0, list(defaults)  # as in each new thread

    def number(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.gpu if index is None else index

    def set_device(self, device):
        self.gpu = self.number(device)
        self.contexts.add(self.gpu)

    def current_stream(self, device=None):
        return self.streams[self.number(device)]

    @contextlib.contextmanager
    def device(self, device):
        before, self.gpu = self.gpu, self.number(device)
        if self.gpu != before:
            self.contexts.add(self.gpu)
        yield
        self.gpu = before

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.streams[stream.device.index] = self.current_stream(stream.device), stream
        with self.device(stream.device):
            yield
        self.streams[stream.device.index] = before
        self.contexts.add(self.gpu)

    def is_ready_for(self, tensor, stream):
        """Whether the stream can read it: on its device, after it was filled, and kept alive."""
        event = self.filled_by[tensor]
        is_kept = event.stream is stream or stream in self.recorded_on.get(tensor, ())
        return event.stream.device == stream.device and stream.comes_after(event) and is_kept


def install(monkeypatch):
    defaults = [Stream(f"cuda:{number}") for number in range(2)]
    gpus = StandIn(defaults, WeakIdKeyDictionary(), WeakIdKeyDictionary(), set())
    real_to = torch.Tensor.to

    def to(tensor, *args, **options):
        if not (args and isinstance(args[0], torch.device) and args[0].type == "cuda"):
            return real_to(tensor, *args, **options)
        gpus.filled_by[copy := tensor.clone()] = gpus.current_stream(args[0]).enqueue()
        return copy

    def pin_memory(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)

    def record_stream(tensor, stream):
        gpus.recorded_on.setdefault(tensor, []).append(stream)

    def empty(*args, real=torch.empty, pin_memory=False, **options):
        return real(*args, **options)

    monkeypatch.setattr(torch, "empty", empty)
    for method in (to, pin_memory, record_stream):
        monkeypatch.setattr(torch.Tensor, method.__name__, method)
    for name in ("set_device", "current_stream", "device", "stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(gpus, name))
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: gpus.gpu)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    return gpus

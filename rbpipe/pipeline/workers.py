"""Worker processes that each answer one call at a time."""

import contextlib
import io
import multiprocessing
import os
import pickle
import queue
import random
import signal
import socket
import struct
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_ALIGN = 64
_PIECES_PER_SEND = 512


class _Pickler(pickle.Pickler):
    """Sends tensors as plain bytes: a shared-memory file for each would cost far more."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not value.is_cpu or not value.numel():
            return NotImplemented
        if value.layout is not torch.strided or value.is_nested or value.requires_grad:
            return NotImplemented
        flat = value.resolve_conj().resolve_neg().contiguous().as_strided((value.numel(),), (1,))
        return _tensor, (
            pickle.PickleBuffer(flat.view(torch.uint8).numpy().data),
            value.dtype,
            value.shape,
        )


def _tensor(memory: memoryview, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _encode(message: Any) -> list[Any]:
    """The count and sizes of the pieces, then each piece, padded to keep tensors aligned."""
    body, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(body, protocol=5, buffer_callback=buffers.append).dump(message)
    pieces = [body.getbuffer(), *(buffer.raw() for buffer in buffers)]
    encoded: list[Any] = [struct.pack(f"{len(pieces) + 1}q", len(pieces), *map(len, pieces))]
    for piece in pieces:
        encoded += [piece, bytes(-len(piece) % _ALIGN)]
    return encoded


def _send(link: socket.socket, pieces: list[Any]) -> None:
    for start in range(0, len(pieces), _PIECES_PER_SEND):
        some = pieces[start : start + _PIECES_PER_SEND]
        sent = link.sendmsg(some)
        for piece in some:  # a signal can cut the call short
            if sent < len(piece):
                link.sendall(piece[sent:])
            sent = max(sent - len(piece), 0)


def _fill(link: socket.socket, memory: memoryview) -> memoryview:
    done = 0
    while done < len(memory):
        if not (size := link.recv_into(memory[done:], 0, socket.MSG_WAITALL)):
            raise EOFError
        done += size
    return memory


def _receive(link: socket.socket) -> Any:
    (count,) = _fill(link, memoryview(bytearray(8))).cast("q")
    sizes = _fill(link, memoryview(bytearray(8 * count))).cast("q")
    block = np.empty(sum(size + -size % _ALIGN for size in sizes) + _ALIGN, np.uint8)
    memory = _fill(link, block[-block.ctypes.data % _ALIGN :][: len(block) - _ALIGN].data)
    pieces, at = [], 0
    for size in sizes:
        pieces.append(memory[at : at + size])
        at += size + -size % _ALIGN
    return pickle.loads(pieces[0], buffers=pieces[1:])


def _portable(error: BaseException) -> BaseException:
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"It was raised in a loader worker:\n{trace}")
    return error


def _serve(
    answer: Callable[..., Any], link: socket.socket, inherited: list[socket.socket], seed: int
) -> None:
    for other in inherited:  # while this process holds the parent's ends, it cannot see them close
        other.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and ends its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            args = _receive(link)
            try:
                reply = _encode((answer(*args), None))
            except BaseException as error:
                reply = _encode((None, _portable(error)))
            _send(link, reply)


def _stop(parent: int, processes: list[Any], links: list[socket.socket]) -> None:
    if os.getpid() != parent:
        return
    for process in processes:
        process.kill()  # whatever a worker holds, a lock included, goes with it
    for process in processes:
        process.join()
    for link in links:
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)
        link.close()


class Workers:
    """``call(*args)`` returns ``answer(*args)`` from whichever worker is free."""

    def __init__(self, answer: Callable[..., Any], seeds: list[int], method: str | None) -> None:
        if not hasattr(socket.socket, "sendmsg"):
            raise ValueError("Workers need Linux or macOS. Use num_workers=0 with prefetch.")
        context: Any = multiprocessing.get_context(method)
        self._idle: queue.SimpleQueue[tuple[socket.socket, Any]] = queue.SimpleQueue()
        self._links: list[socket.socket] = []
        self._processes: list[Any] = []
        self.stop = weakref.finalize(self, _stop, os.getpid(), self._processes, self._links)
        try:
            for seed in seeds:
                ours, theirs = socket.socketpair()
                self._links.append(ours)
                inherited = self._links if context.get_start_method() == "fork" else []
                with theirs:
                    process = context.Process(
                        target=_serve, args=(answer, theirs, inherited, seed), daemon=True
                    )
                    process.start()
                self._processes.append(process)
                self._idle.put((ours, process))
        except BaseException:
            self.stop()
            raise

    def call(self, *args: Any) -> Any:
        link, process = self._idle.get()
        try:
            _send(link, _encode(args))
            result, error = _receive(link)
        except (EOFError, OSError):
            raise RuntimeError(
                f"Loader worker {process.pid} died. It may have run out of memory, or crashed in "
                "a stage; num_workers=0 shows which."
            ) from None
        finally:
            self._idle.put((link, process))
        if error is not None:
            raise error
        return result


class IdleWorkers:
    """Keeps a pass's workers for the next, if that would give its own the same ``copy``."""

    def __init__(self) -> None:
        self._kept: list[tuple[Any, Workers]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return IdleWorkers, ()

    def take(self, copy: Any) -> Workers | None:
        if self._kept and self._kept[0][0] == (os.getpid(), copy):
            return self._kept.pop()[1]
        self.close()
        return None

    def keep(self, copy: Any, workers: Workers) -> None:
        self.close()
        self._kept.append(((os.getpid(), copy), workers))

    def close(self) -> None:
        with contextlib.suppress(IndexError):  # another thread may be closing it too
            self._kept.pop()[1].stop()

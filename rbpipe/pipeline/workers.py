"""Worker processes that each answer one call at a time."""

import contextlib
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

from rbpipe.pipeline import wire

_ALIGN = 64
_PIECES_PER_SEND = 512


class WorkerDied(RuntimeError):
    pass


def _encode(message: Any) -> list[Any]:
    """The count and sizes of the pieces, then each piece, padded to keep tensors aligned."""
    buffers: list[pickle.PickleBuffer] = []
    pieces = [wire.dumps(message, buffers.append), *(buffer.raw() for buffer in buffers)]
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


def _serve(answer: Callable[..., Any], link: socket.socket, inherited: list[socket.socket]) -> None:
    for other in inherited:  # while this process holds the parent's ends, it cannot see them close
        other.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and ends its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            seed, args = _receive(link)
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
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
    """``version`` is that of all that ``answer`` refers to, of which they have a copy."""

    def __init__(
        self, answer: Callable[..., Any], count: int, method: str | None, version: Any
    ) -> None:
        self.version: Any = os.getpid(), version
        if not hasattr(socket.socket, "sendmsg"):
            raise ValueError("Workers need Linux or macOS. Use num_workers=0 with prefetch.")
        context: Any = multiprocessing.get_context(method)
        self._idle: queue.SimpleQueue[tuple[socket.socket, Any]] = queue.SimpleQueue()
        self._links: list[socket.socket] = []
        self._processes: list[Any] = []
        self.stop = weakref.finalize(self, _stop, os.getpid(), self._processes, self._links)
        try:
            for _ in range(count):
                ours, theirs = socket.socketpair()
                self._links.append(ours)
                inherited = self._links if context.get_start_method() == "fork" else []
                with theirs:
                    process = context.Process(
                        target=_serve, args=(answer, theirs, inherited), daemon=True
                    )
                    process.start()
                self._processes.append(process)
                self._idle.put((ours, process))
        except BaseException:
            self.stop()
            raise

    def call(self, seed: int, *args: Any) -> Any:
        """``answer(*args)``, from whichever worker is free, with its global generators seeded."""
        link, process = self._idle.get()
        try:
            _send(link, _encode((seed, args)))
            result, error = _receive(link)
        except (EOFError, OSError):
            self.version = None
            raise WorkerDied(
                f"Loader worker {process.pid} died. It may have run out of memory, or crashed in "
                "a stage; num_workers=0 shows which."
            ) from None
        finally:
            self._idle.put((link, process))
        if error is not None:
            raise error
        return result


class WorkerPool:
    """A loader's workers. Each pass borrows them, and if they persist they wait for the next."""

    def __init__(self, count: int, method: str | None, persists: bool) -> None:
        self.count, self._method, self.persists = count, method, persists
        self._idle: list[Workers] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerPool, (self.count, self._method, self.persists)

    def lend(self, answer: Callable[..., Any], version: Any) -> Workers:
        with contextlib.suppress(IndexError):
            if (idle := self._idle.pop()).version == (os.getpid(), version):
                return idle
            idle.stop()
        return Workers(answer, self.count, self._method, version)

    def take_back(self, workers: Workers) -> None:
        self.close()
        if self.persists:
            self._idle.append(workers)
        else:
            workers.stop()

    def close(self, wait: bool = True) -> None:
        with contextlib.suppress(IndexError):  # another thread may be closing it too
            self._idle.pop().stop()

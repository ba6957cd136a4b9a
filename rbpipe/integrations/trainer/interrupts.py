"""Holding Ctrl-C back until the fit loop is where a checkpoint is exact."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint


class HeldInterrupt:
    """Ctrl-C inside an optimizer's step would leave only some of the weights updated.

    While ``is_busy()``, the first Ctrl-C waits for ``raise_if_held``. A second acts at once.
    """

    def __init__(self, is_busy: Callable[[], bool]) -> None:
        self._is_busy = is_busy
        self._held = False
        self._process = os.getpid()

    def watch(self, trainer: Trainer) -> None:
        """Acts only if an interrupt saves a checkpoint, and no other handler is set."""
        saves = any(
            isinstance(callback, OnExceptionCheckpoint)
            or (isinstance(callback, ModelCheckpoint) and callback.save_on_exception)
            for callback in trainer.checkpoint_callbacks
        )
        usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if saves and usual and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._on_interrupt)

    def stop(self) -> None:
        if signal.getsignal(signal.SIGINT) == self._on_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def raise_if_held(self) -> None:
        if self._held:
            self._held = False
            raise KeyboardInterrupt

    def _on_interrupt(self, *_: Any) -> None:
        if self._held or os.getpid() != self._process or not self._is_busy():
            self._held = False
            raise KeyboardInterrupt
        self._held = True

"""Makes the command behave the same in any locale and pipeline."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def restart_in_utf8() -> None:
    """Replace this process with one in Python's UTF-8 mode, unless the locale is UTF-8 already.

    jsonargparse reads and saves configs in the locale's encoding, and the paths in them are opened
    in it too. Python fixes the encoding of paths when it starts.
    """
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


@contextmanager
def quiet_on_closed_pipe() -> Iterator[None]:
    """Exit without an error if the output's reader has left, as ``head`` does."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(0) from None

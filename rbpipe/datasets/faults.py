"""Errors for a source that is cut off, damaged or at odds with itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from rbpipe.arguments import clipped


def printable(text: str) -> str:
    """With control characters spelled out, so that a file's text cannot command a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class Damaged(ValueError):
    """A fault in one part of a source. The other episodes may be sound."""


@contextmanager
def reading(path: object, place: str) -> Iterator[None]:
    """Name the file and place in what a library raises, since damage surfaces as any error."""
    try:
        yield
    except (ImportError, MemoryError, Damaged):
        raise
    except Exception as error:
        raise Damaged(
            f"{path}: cannot read {place} ({type(error).__name__}: {clipped(str(error))}). "
            "If the data is cut off or damaged, download or record it again."
        ) from error


@contextmanager
def in_episode(number: int | None) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        if number is None:
            raise
        mend = f"To do without episode {number}, list the others in episodes=."
        raise ValueError(f"{error} {mend}") from error

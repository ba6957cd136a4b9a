"""Asking the disk for all of a batch's rows at once. A gather alone would wait for each in turn."""

import mmap

import numpy as np

from rbpipe.kernels.compiling import address_of, call_c, long_kernel
from rbpipe.kernels.ring import ring_places

# Asking for a row that is in memory costs several times its copy. So a batch looks at a few rows,
# and only if one is absent does it ask, as do so many batches after it.
_LOOKS, _BATCHES_AFTER_A_MISS = 2, 64
PAGE = mmap.PAGESIZE


@long_kernel
def read_ahead(
    calls: tuple[int, int, int],
    records: np.ndarray,
    streams: int,
    spans: np.ndarray,
    left: np.ndarray,
    ids: np.ndarray,
    trail: np.ndarray | None,
    start: int,
    stop: int,
) -> None:
    """``spans`` has a line of the trail, and the bytes that it reads. ``left`` counts batches."""
    is_resident, advise, will_need = calls
    base, width, answer = address_of(records), records.shape[1], np.ones(1, np.uint8)
    if trail is None:
        cells = np.empty((1, stop - start), np.int64)
        ring_places(ids[start:stop], streams, len(records) // streams, cells[0])
    else:
        cells = trail[:, start:stop]
    for look in range(min(_LOOKS, stop - start)):
        line, at, _ = spans[(ids[start] + look) % len(spans)]
        cell = max(cells[line, look * (stop - start) // _LOOKS], 0)
        call_c(is_resident, ((base + cell * width + at) & -PAGE, 1, address_of(answer)))
        if not answer[0] & 1:
            left[0] = _BATCHES_AFTER_A_MISS
    if left[0] <= 0:
        return
    left[0] -= 1
    asked = 0, 0
    for row in range(stop - start):
        for line, first, end in spans:
            record = base + max(cells[line, row], 0) * width
            pages = (record + first) & -PAGE, (record + end + PAGE - 1) & -PAGE
            if pages != asked:
                call_c(advise, (pages[0], pages[1] - pages[0], will_need))
                asked = pages

"""What needs no values can be checked on the meta device. The list model covers the values."""

import torch

from rbpipe import LazyTensorStorage, ReplayBuffer
from tests.support import numbered


def on_meta():
    return ReplayBuffer(storage=LazyTensorStorage(4, device="meta"), batch_size=2, prefetch=2)


def test_a_first_write_in_inference_mode_leaves_the_storage_writable():
    buffer = on_meta()
    with torch.inference_mode():
        buffer.extend(numbered(2))
    buffer.extend(numbered(1))
    assert len(buffer) == 3


def test_the_uniform_path_reads_no_value_back_from_the_device():
    buffer = on_meta()
    for _ in range(3):
        buffer.extend({"x": torch.zeros(3, device="meta"), "next": {"done": [False] * 3}})
        assert all(leaf.is_meta for leaf in buffer.sample().values(True, True))

"""Slips that are easy to make, and what the error then says."""

import pytest
import torch

import rbpipe
from tests.support import filled, numbered


def test_a_missing_key_suggests_its_namesakes_first_and_counts_the_rest():
    rows = {f"stat{n}": torch.zeros(2) for n in range(10)}
    with pytest.raises(ValueError, match=r"one of: \('observation', 'state'\), .* and \d more"):
        filled(rows | {"observation": {"state": torch.zeros(2)}}, views=rbpipe.Select(["state"]))


def test_a_tuple_of_two_fields_is_told_to_be_a_list():
    buffer = filled({"a": torch.zeros(2), "b": torch.zeros(2)})
    with pytest.raises(ValueError, match="for several keys, pass a list"):
        buffer.update_rows(buffer[:], ("a", "b"))


@pytest.mark.parametrize("base", [rbpipe.PrioritizedSampler, rbpipe.SliceSampler])
def test_a_sampler_that_skips_its_bases_constructor_is_told_so(base):
    class Own(base):
        def __init__(self):
            self.floor = 1

    with pytest.raises(TypeError, match=r"Own.__init__ must call super"):
        filled(numbered(4), sampler=Own())


def test_a_write_after_loading_a_finished_buffer_is_told_about_the_checkpoint():
    finished, loaded = filled(numbered(4)), filled(numbered(4))
    finished.finish()
    loaded.load_state_dict(finished.state_dict())
    with pytest.raises(rbpipe.BufferFinished, match=r"save before finish\(\)"):
        loaded.extend(numbered(1))

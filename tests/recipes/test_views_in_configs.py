"""Views and slice samplers, as a YAML config spells them."""

import jsonargparse
import pytest
import torch
from tensordict import TensorDict

from rbpipe import ReplayBuffer, View
from rbpipe.cli.configs import load_config

BUFFER = """
    storage: {class_path: rbpipe.LazyTensorStorage, init_args: {max_size: 8}}
    batch_size: 96
    seed: 0
"""
SPELLINGS = pytest.mark.parametrize(
    "key", [lambda *path: ".".join(path), lambda *path: list(path)], ids=["dotted", "list"]
)


def two_episodes():
    """Row `t` is at position `t`, and earns `t + 1`. Rows 3 and 7 end their episodes."""
    steps = torch.arange(8)
    ends = steps % 4 == 3
    fields = {
        "t": steps,
        "state": {"position": steps, "target": torch.full([8], -1)},
        "next": {"state": {"position": steps + 1}, "reward": torch.zeros(8), "done": ends},
        "own": {"pay": steps + 1.0, "won": steps == 3, "late": steps == 7, "over": ends},
    }
    return TensorDict(fields, [8])


class Earlier(View):
    def __init__(self, key: str | list[str], steps: int = 1):
        self.key, self.steps = key, steps

    def taps(self, fields):
        return {"earlier": fields[self.key].shifted(-self.steps, pad="zero")}


def distance(achieved, desired):
    return (desired - achieved).float()


def buffer_from(settings, rows=None):
    """Uses the command's loader and parser without its trainer, which takes seconds to set up."""
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(ReplayBuffer, "buffer")
    config = parser.parse_object({"buffer": load_config(BUFFER) | load_config(settings)})
    buffer = parser.instantiate(config).buffer
    buffer.extend(rows or two_episodes())
    return buffer


def by_row(batch, *key):
    """The one value that each of the eight rows has in the batch."""
    found = [batch[key][batch["t"] == t].unique(dim=0).tolist() for t in range(8)]
    assert [len(values) for values in found] == [1] * 8
    return [values[0] for values in found]


@SPELLINGS
def test_views_that_add_and_drop_fields_take_effect_together(key):
    position = key("state", "position")
    # A key of a YAML mapping cannot be a list, so Window's has only one spelling.
    batch = buffer_from(f"""
      views:
        - class_path: rbpipe.Select
          init_args: {{keys: [t, {position}]}}
        - class_path: rbpipe.Window
          init_args: {{offsets: {{own.pay: {{start: -1, stop: 1}}}}, pad: zero}}
        - class_path: rbpipe.Goal
          init_args: {{key: {position}, out: goal, discount: 0}}
        - class_path: rbpipe.ReturnToGo
          init_args: {{gamma: 0.5, reward_key: {key("own", "pay")}}}
        - class_path: rbpipe.Timestep
          init_args: {{out: [clock, step]}}
        - class_path: {__name__}.Earlier
          init_args: {{key: {position}, steps: 2}}
    """).sample()
    assert "next" not in batch
    assert list(batch["state"].keys()) == ["position"]
    assert by_row(batch, "own", "pay")[3:6] == [[3, 4], [0, 5], [5, 6]]
    assert by_row(batch, "own", "pay_is_pad")[3:5] == [[False, False], [True, False]]
    assert by_row(batch, "goal") == [1, 2, 3, 3, 5, 6, 7, 7]
    assert by_row(batch, "return_to_go") == [3.25, 4.5, 5, 4, 10.75, 11.5, 11, 8]
    assert by_row(batch, "clock", "step") == [0, 1, 2, 3] * 2
    assert by_row(batch, "earlier") == [0, 0, 0, 1, 0, 0, 4, 5]


@SPELLINGS
def test_hindsight_takes_its_function_and_keys(key):
    batch = buffer_from(f"""
      views:
        - class_path: rbpipe.Hindsight
          init_args:
            reward: {__name__}.distance
            achieved: {key("state", "position")}
            desired: {key("state", "target")}
            fraction: 1
            strategy: final
    """).sample()
    assert by_row(batch, "state", "target") == [4] * 4 + [8] * 4
    assert by_row(batch, "next", "reward") == [3, 2, 1, 0] * 2


@SPELLINGS
@pytest.mark.parametrize(("argument", "flag"), [("terminated_key", "won"), ("done_key", "over")])
def test_nstep_takes_its_keys(key, argument, flag):
    batch = buffer_from(f"""
      views:
        - class_path: rbpipe.NStep
          init_args:
            n: 2
            gamma: 0.5
            reward_key: {key("own", "pay")}
            {argument}: {key("own", flag)}
            truncated_key: {key("own", "late")}
            next_keys: [{key("state", "position")}]
    """).sample()
    assert by_row(batch, "own", "pay") == [2, 3.5, 5, 4, 8, 9.5, 11, 8]
    assert by_row(batch, "discount") == [0.25, 0.25, 0, 0, 0.25, 0.25, 0.25, 0.5]
    assert by_row(batch, "state", "position") == [1, 2, 3, 3, 5, 6, 7, 7]


def test_slices_cross_episodes_and_are_weighed_by_all_their_steps():
    buffer = buffer_from("""
      sampler:
        class_path: rbpipe.PrioritizedSliceSampler
        init_args: {slice_len: 3, alpha: 1, cross_episodes: true, max_fraction: 0.9}
    """)
    buffer.update_priority(torch.arange(8), (torch.arange(8) == 4).float())
    # With only one of the two settings, every slice would start at row 4.
    assert set(buffer.sample()["t"][::3].tolist()) == {2, 3, 4}


def test_ragged_fields_groups_and_rules_take_effect_together():
    settings = """
    storage: {class_path: rbpipe.LazyTensorStorage, init_args: {max_size: 8, ragged: [answer.ids]}}
    sampler: {class_path: rbpipe.GroupSampler, init_args: {key: about.prompt, size: 2}}
    retention:
      - {class_path: rbpipe.MaxUses, init_args: {n: 2}}
      - {class_path: rbpipe.MaxStaleness, init_args: {n: 1, key: [about, version]}}
    token_budget: 1e3
    batch_size: 4
    """
    about = {"prompt": [0, 0, 1, 1], "version": [0, 0, 1, 1]}
    buffer = buffer_from(settings, {"answer": {"ids": [[1], [2], [3], [4, 5]]}, "about": about})
    buffer.version = 2
    assert buffer.sample()["answer", "ids"].tolist() == [[[3, 0], [4, 5]]] * 2
    assert len(buffer) == 0

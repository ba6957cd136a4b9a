import numpy as np
import pytest
import torch

import rbpipe
from rbpipe import Normalize, field_stats, load_dataset, split_dataset
from rbpipe.datasets import statistics
from rbpipe.datasets.readers import common
from tests.datasets.robots import all_frames, all_states, write_lerobot
from tests.support import filled

LEVELS = {"min": 0, "q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99, "max": 1}


def check(stats, values, rtol=1e-6):
    expected = {name: np.quantile(values, level, axis=0) for name, level in LEVELS.items()}
    expected |= {"mean": values.mean(axis=0), "std": values.std(axis=0)}
    assert set(stats.keys()) == set(expected)
    for name, own in expected.items():
        np.testing.assert_allclose(stats[name], own, rtol=rtol, err_msg=name)


@pytest.mark.parametrize("run_bytes", [100, 1 << 23])
def test_statistics_are_for_each_element_and_for_each_channel(tmp_path, monkeypatch, run_bytes):
    dataset = load_dataset(folder := write_lerobot(tmp_path / "robot"))
    monkeypatch.setattr(common, "RUN_BYTES", run_bytes)
    stats = field_stats(dataset)
    check(stats["action"], -all_states().astype(float))
    check(stats["observation", "images", "top"], all_frames(folder).reshape(-1, 3).astype(float))
    other = field_stats(dataset, "observation.state", quantiles=[0.025])
    assert "q2.5" in other["observation", "state"].keys()  # noqa: SIM118


def test_large_fields_are_ranked_on_rows_that_miss_no_step_of_an_episode(monkeypatch):
    monkeypatch.setattr(statistics, "_MOST_RANKED", 1000)
    steps = torch.arange(100_000) % 100
    images = steps.to(torch.uint8)[:10_000, None, None, None].expand(-1, 16, 16, 1)
    for values in (steps, images):
        stats = field_stats(filled({"action": values}, len(values)), "action", max_images=1000)
        assert [stats["action", q].item() for q in ("q10", "q90")] == pytest.approx([10, 89], abs=2)


@pytest.mark.parametrize("stats_of", [field_stats, rbpipe.observation_stats])
def test_statistics_of_a_ragged_field_are_refused_by_name(stats_of):
    buffer = rbpipe.ReplayBuffer(storage=rbpipe.LazyTensorStorage(2, ragged=["observation"]))
    buffer.extend({"observation": [torch.ones(2), torch.ones(3)], "action": torch.ones(2)})
    with pytest.raises(TypeError, match=r"'observation'.*not ragged"):
        stats_of(buffer)


@pytest.mark.parametrize("mode", ["mean_std", "min_max", "quantiles"])
def test_a_stage_scales_fields_and_twins_and_undoes_it(mode):
    values = (
        torch.randn(500, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([9, 1, 0])
        + 4
    )
    rows = {"observation": {"a": values}, "next": {"observation": {"a": values}}, "action": -values}
    buffer = filled(rows, 500)
    normalize = Normalize({"observation": mode, "action": "mean_std"}).fit(buffer)
    batch = normalize(buffer[:])
    scaled = batch["observation", "a"]
    ends = {
        "mean_std": (scaled.mean(0) - 1, scaled.std(0, correction=0)),
        "min_max": scaled.aminmax(dim=0),
        "quantiles": scaled.quantile(torch.tensor([0.01, 0.99]), dim=0),
    }
    assert [end[:2].tolist() for end in ends[mode]] == [
        pytest.approx([x, x], abs=1e-4) for x in (-1, 1)
    ]
    assert not scaled[:, 2].any()
    assert batch["next", "observation", "a"].equal(scaled)
    torch.testing.assert_close(normalize.undo(batch)["next", "observation", "a"], values)
    assert batch["observation", "a"].equal(scaled)
    torch.testing.assert_close(normalize.undo(batch["action"], "action"), -values)


def test_a_split_fits_it_on_the_training_side_for_windows_and_images(tmp_path):
    normalize = Normalize({"action": "min_max", "observation.images": "mean_std"})
    views = rbpipe.Window({"action": [0, 1], "observation.images.top": [0]})
    options = {"transform": normalize, "views": views, "batch_size": 62}
    train, val = split_dataset(write_lerobot(tmp_path / "robot"), 0.3, **options)
    assert normalize.stats["action", "mean"].allclose(train[:]["action"].mean(0))
    (batch,), (held_out,) = train, val
    assert [end.item() for end in batch["action"].aminmax()] == [-1, 1]
    assert batch["observation", "images", "top"].mean((0, 1, 2, 3)).abs().max() < 1e-3
    restored = normalize.undo(held_out)["action"][:, 0]
    torch.testing.assert_close(restored, val[held_out["index"]]["action"])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda buffer: Normalize({"x": "zscore"}), "one of .'mean_std'"),
        (lambda buffer: Normalize({"x": "min_max"})(buffer[:]), r"fit\(buffer\)"),
        (lambda buffer: Normalize({"y": "min_max"}).fit(buffer), "no numbers under 'y'"),
        (lambda buffer: Normalize({"x": "min_max"}).fit(buffer).undo(torch.ones(1)), "which field"),
        (
            lambda buffer: Normalize({"x": "min_max"}).fit(buffer)(buffer[:].exclude("x")),
            "not have",
        ),
    ],
)
def test_a_stage_that_cannot_work_says_why(use, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        use(filled({"x": [1.0, 2.0]}, 2))


@pytest.mark.parametrize("twin", ["next.x", "next", None])
def test_a_twin_is_scaled_once_and_can_be_undone_by_its_own_key(twin):
    buffer = filled({"x": [10.0, 30.0], "next": {"x": torch.tensor([30.0, 10.0])}}, 2)
    normalize = Normalize(dict.fromkeys(["x", twin or "x"], "min_max")).fit(buffer)
    batch = normalize(buffer[:])
    assert batch["next", "x"].tolist() == [1, -1]
    assert normalize.undo(batch)["next", "x"].tolist() == [30, 10]
    assert normalize.undo(batch["next", "x"], "next.x").tolist() == [30, 10]


def test_saved_statistics_may_be_a_dict_and_must_suit_the_mode():
    stats = Normalize({"x": "min_max"}).fit(filled({"x": [1.0, 3.0]}, 2)).stats.to_dict()
    assert Normalize({"x": "min_max"}, stats).undo(torch.ones(1), "x").item() == 3
    assigned = Normalize({"x": "min_max"})
    assigned.stats = stats
    assert assigned.undo(torch.ones(1), "x").item() == 3
    with pytest.raises(ValueError, match="q01 and q99 of 'x'"):
        Normalize({"x": "quantiles"}, stats).undo(torch.ones(1), "x")


def test_a_plain_dict_or_a_single_field_is_scaled_as_a_batch_is():
    rows = {"observation": {"state": torch.tensor([0.0, 4.0])}, "action": torch.tensor([1.0, 3.0])}
    normalize = Normalize({"observation": "min_max", "action": "min_max"}).fit(filled(rows))
    assert normalize(rows)["observation", "state"].tolist() == [-1, 1]
    assert rows["observation"]["state"].tolist() == [0, 4]
    assert normalize.scale(np.float32([1, 2]), "observation.state").tolist() == [-0.5, 0]
    with pytest.raises(ValueError, match=r"scale\(tensor, key\)"):
        normalize({"observation": rows["observation"]})

"""What each release saved opens whole: format 1 is commit 4733db0's, and format 2 d365c11's."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import ray
import torch

import rbpipe
from tests.ranks import on_two_ranks
from tests.released import buffers, fits, layer, scenarios
from tests.released.contents import all_anchors, contents, counts

FIXTURES = Path(__file__).with_name("fixtures")
FORMATS = ("v1", "v2")
EXPECTED = {each: json.loads((FIXTURES / each / "expected.json").read_text()) for each in FORMATS}
WHOLE = scenarios.WHOLE | scenarios.ADDED_IN_FORMAT_2 | scenarios.ON_RAY
FITS = fits.FITS | fits.ADDED_IN_FORMAT_2

# A position that is dropped with a warning is a fault here.
pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "error:.*(afresh|a new one begins|cannot continue|new episodes)"
)


def saved(names):
    """Each of these scenarios, in each format that has it."""
    return [(version, name) for name in names for version in FORMATS if name in EXPECTED[version]]


def state(version, name):
    return torch.load(FIXTURES / version / f"{name}.pt", weights_only=True)


def load(buffer, version, name):
    if name in scenarios.IN_FOLDERS:
        buffer.loads(FIXTURES / version / name)
    else:
        buffer.load_state_dict(state(version, name))


def assert_alike(found, expected):
    """Exactly, but for the last digits of priorities' weights."""
    if isinstance(expected, list):  # a mixture's buffers
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
        return
    assert found | {"weights": None} == expected | {"weights": None}
    assert found.get("weights", {}) == pytest.approx(expected.get("weights", {}), abs=2e-5)


def assert_goes_on_with(anchors, left, expected_contents):
    """Each row that is left and held comes once, before any other. An overwritten one may come."""
    first = expected_contents[0] if isinstance(expected_contents, list) else expected_contents
    overwritten = set(left) - set(first["held"])
    due = [step for step in left if step not in overwritten]
    held = (step for step in anchors if step not in overwritten)
    assert sorted(itertools.islice(held, len(due))) == due
    return held


def assert_whole(buffer, scenario, expected):
    assert counts(buffer) == expected["counts"]
    if left := expected["left"]:
        samples = all_anchors(buffer, buffers.samples(buffer))
        assert_goes_on_with(samples, left["sample"], expected["contents"])
        rest = assert_goes_on_with(all_anchors(buffer, buffer), left["pass"], expected["contents"])
        assert isinstance(buffer, rbpipe.Mixture) or list(rest) == []
    assert_alike(contents(buffer), expected["contents"])
    assert buffers.afterwards(scenario, buffer) == expected["afterwards"]


def test_every_scenario_has_a_fixture_in_the_newest_format():
    ranks = [f"{name}-{rank}" for name in scenarios.ON_TWO_RANKS for rank in range(2)]
    names = {*WHOLE, *FITS, *scenarios.POSITIONS, *scenarios.TORCHDATA, *layer.LAYER, *ranks}
    assert names == set(EXPECTED[FORMATS[-1]]) >= set(EXPECTED[FORMATS[0]])


@pytest.mark.parametrize(("version", "name"), saved(n for n in WHOLE if not n.startswith("ray-")))
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_buffer_opens_whole(version, name, saved_again):
    with WHOLE[name].empty() as buffer, WHOLE[name].empty() as between:
        load(between if saved_again else buffer, version, name)
        if saved_again:
            buffer.load_state_dict(between.state_dict())
        assert_whole(buffer, WHOLE[name], EXPECTED[version][name])


def assert_resumes(buffer, loader, version, name):
    expected = EXPECTED[version][name]
    loader.load_state_dict(state(version, name))
    batches = list(loader)
    assert len(batches) == expected["batches"]
    if isinstance(buffer, rbpipe.Mixture):  # its buffers' epochs begin anew with the loader's
        given = list(all_anchors(buffer, batches))
        assert len(set(given).intersection(expected["left"])) == len(given) > 0
    elif expected["left"]:
        going_on = itertools.chain(batches, buffers.epochs(loader))
        assert_goes_on_with(all_anchors(buffer, going_on), expected["left"], expected["contents"])
    assert_alike(contents(buffer), expected["contents"])


@pytest.mark.parametrize(("version", "name"), saved(scenarios.POSITIONS))
def test_a_loader_goes_on_with_the_rest_of_its_epoch(version, name, tmp_path):
    make, keywords = scenarios.POSITIONS[name]
    with buffers.forget_priorities(make(tmp_path)) as buffer:
        assert_resumes(buffer, rbpipe.ReplayLoader(buffer, **keywords), version, name)


@pytest.mark.parametrize(("version", "name"), saved(["loader-oversize", "loader-oversize-frames"]))
def test_a_position_under_other_row_ids_can_be_saved_again(version, name):
    make, _ = scenarios.POSITIONS[name]
    with make(None) as between, make(None) as buffer:
        first, second = rbpipe.ReplayLoader(between), rbpipe.ReplayLoader(buffer)
        first.load_state_dict(state(version, name))
        second.load_state_dict(first.state_dict())
        assert sorted(all_anchors(buffer, second)) == EXPECTED[version][name]["left"]


def test_a_position_under_other_row_ids_refuses_other_rows():
    other = scenarios.Replaced(last=250, rows=lambda at, count: scenarios.steps(at + 35, count))
    with other.fill(other.empty()) as buffer, pytest.raises(rbpipe.CheckpointError, match="those"):
        rbpipe.ReplayLoader(buffer).load_state_dict(state("v2", "loader-oversize"))


@pytest.mark.parametrize(("version", "name"), saved(scenarios.TORCHDATA))
def test_torchdata_goes_on_with_the_rest_of_its_epoch(version, name):
    with scenarios.in_epochs() as buffer:
        assert_resumes(buffer, scenarios.TORCHDATA[name](buffer), version, name)


def resume_as_rank(rank, version):
    given = {}
    for name, (make, keywords) in scenarios.ON_TWO_RANKS.items():
        with buffers.forget_priorities(make(None)) as buffer:
            loader = rbpipe.ReplayLoader(buffer, **keywords)
            loader.load_state_dict(state(version, f"{name}-{rank}"))
            batches, expected = list(loader), EXPECTED[version][f"{name}-{rank}"]
            assert len(batches) == expected["batches"], name
            given[name] = list(all_anchors(buffer, batches))
            assert_alike(contents(buffer), expected["contents"])
    return given


@pytest.mark.parametrize("version", FORMATS)
def test_two_ranks_go_on_with_the_rest_of_their_epoch(version):
    first, second = on_two_ranks(resume_as_rank, version)

    def left(name):
        return [set(EXPECTED[version][f"{name}-{rank}"]["left"]) for rank in range(2)]

    for name in ("ranks-epochs", "ranks-slice-epochs"):
        assert sorted(first[name] + second[name]) == sorted(set.intersection(*left(name)))
    for given, own in zip((first, second), left("ranks-unsharded"), strict=True):
        assert sorted(given["ranks-unsharded"]) == sorted(own)
    mixed = first["ranks-mixture"] + second["ranks-mixture"]
    assert len(set(mixed)) == len(mixed) > 0
    assert set(mixed) <= set.intersection(*left("ranks-mixture"))


def test_a_position_in_a_split_of_format_1_goes_on(tmp_path):
    position, loader = state("v1", "split"), rbpipe.ReplayLoader(scenarios.split(tmp_path))
    loader.load_state_dict(position["state"])
    given = [action for batch in loader for action in batch["action"].tolist()]
    assert sorted(given) == sorted(itertools.chain(*position["rest"]))
    other_side = rbpipe.ReplayLoader(scenarios.split(tmp_path, side=1))
    with pytest.raises(rbpipe.CheckpointError, match="not those"):
        other_side.load_state_dict(position["state"])


def resume_fit(version, name, folder, callback):
    """From a copy, since a fit may tidy up beside its checkpoint."""
    shutil.copy(FIXTURES / version / f"{name}.ckpt", folder)
    if (rows := FIXTURES / version / f"{name}.ckpt.replay").exists():
        shutil.copytree(rows, folder / rows.name)
    return FITS[name].run(folder, callback, resume=folder / f"{name}.ckpt")


@pytest.mark.parametrize(("version", "name"), saved(FITS))
def test_a_fit_resumes_where_it_stood(version, name, tmp_path):
    found = {}
    look = fits.At(0, lambda *at_start: found.update(fits.standing(*at_start)))
    resume_fit(version, name, tmp_path, look)
    expected = dict(EXPECTED[version][name]["standing"])
    assert_alike(found.pop("contents"), expected.pop("contents"))
    assert found == expected


@pytest.mark.parametrize(("version", "name"), saved(n for n in FITS if FITS[n].has_epochs))
def test_a_fit_trains_on_the_rest_of_its_epoch(version, name, tmp_path):
    trainer = resume_fit(version, name, tmp_path, fits.At(None, None))
    given = [row for epoch, rows in trainer.model.seen if epoch == 0 for row in rows]
    assert sorted(given + EXPECTED[version][name]["taken"]) == list(range(24))


@pytest.mark.parametrize(("version", "name"), saved(["fit-collector", "fit-exact-collector"]))
def test_a_collector_goes_on_with_its_episodes_or_keeps_them_apart(version, name, tmp_path):
    buffer = resume_fit(version, name, tmp_path, fits.At(None, None)).datamodule.buffer
    expected = EXPECTED[version][name]["standing"]
    assert len(buffer) == expected["collected"] + 2 * 5  # five batches, and no second warm-up
    episodes = [buffer[slots] for slots in buffer.episodes()]
    for episode in episodes:
        assert episode["observation"][1:].equal(episode["next", "observation"][:-1])
    newest_saved = set({row % 2: row for row in expected["contents"]["held"]}.values())
    ends = {episode["row_id"][-1].item() for episode in episodes}
    assert newest_saved & ends == (set() if "exact" in name else newest_saved)


@pytest.mark.parametrize(("version", "name"), saved(layer.LAYER))
@pytest.mark.parametrize("form", ["folder", "state"])
def test_a_buffer_of_the_torchrl_layer_opens_whole(version, name, form):
    buffer = layer.LAYER[name][0]()
    if form == "folder":
        buffer.loads(FIXTURES / version / name)
    else:
        buffer.load_state_dict(state(version, name))
    assert_alike(layer.holdings(name, buffer), EXPECTED[version][name])


@pytest.fixture(scope="module")
def local_ray():
    yield
    ray.shutdown()


# Each starts two shards, so the soak run has all but the richest.
@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(
    ("version", "name"),
    [
        pytest.param(version, name, marks=[] if name == "ray-prioritized" else pytest.mark.soak)
        for version, name in saved(scenarios.ON_RAY)
    ],
)
def test_shards_open_whole(version, name):
    with WHOLE[name].empty() as buffer:
        load(buffer, version, name)
        assert_whole(buffer, WHOLE[name], EXPECTED[version][name])

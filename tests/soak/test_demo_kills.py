"""The whole demo with ``exact_resume``, under real kills."""

import random

import pytest

from tests.integrations.kills import assert_survives_three_kills

pytestmark = [pytest.mark.soak, pytest.mark.filterwarnings("ignore:::lightning")]


@pytest.mark.timeout(1200)
def test_the_demo_killed_at_three_random_moments_ends_with_the_same_weights(tmp_path):
    assert_survives_three_kills(tmp_path, ["demo"], save_every=130, chance=random.Random())

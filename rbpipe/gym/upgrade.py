"""Reads the states that earlier releases saved."""

from collections.abc import Mapping
from typing import Any

from rbpipe.gym.episodes import Episode


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state of a collector or of an ``Evaluation``, with every key that it has today."""
    if "curve" in state:
        return {"last_counted": -1, "reached": None, "statistics": {}, **state}
    new = {"dropped_steps": 0, "statistics": {}, **state}
    old = state.get("unfinished")
    if not old or "episodes" in old:
        return new

    def apart(joined: Mapping[str, Any]) -> tuple[Any, ...]:
        sizes = [int(own.sum()) for own in joined["sizes"].split(joined["counts"])]
        return joined["bytes"].split(sizes)

    columns = old["numbers"], old["checksums"], apart(old["actions"]), apart(old["spare_actions"])
    episodes = [
        Episode(number, checksum, actions, len(actions), earlier_actions, {})._asdict()
        for number, checksum, actions, earlier_actions in zip(*columns, strict=True)
    ]
    origin = old["origin"]["rank"], old["origin"]["steps"], *old["origin"]["streams"]
    kept = {key: old[key] for key in ("recurrent_state", "info_layout", "written")}
    return new | {"unfinished": {"origin": origin, "episodes": episodes, **kept}}

"""What the user says of how to read a source."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from rbpipe.arguments import Key, as_key, count, flag, listed, optional_count, spell
from rbpipe.internals import END_FLAGS, USUAL_TRAJ_KEYS, spellings

Value = TypeVar("Value")

PREVIOUS_ACTION, FINAL_OBSERVATION = ALIGNMENTS = "previous_action", "final_observation"
OBSERVED = ("next", "observed")
REWARD_KEYS = (("next", "reward"), ("next.reward",), ("reward",))
_FLAG_KEYS = [key for name in END_FLAGS for key in (("next", name), (f"next.{name}",), (name,))]


@dataclass(frozen=True)
class Options:
    fields: tuple[Key, ...] | None = None
    with_rewards: bool = False  # beside the `fields`, if the source has any
    episodes: tuple[int, ...] | None = None
    split: str | None = None
    keys: Mapping[str, str] = field(default_factory=dict)
    alignment: str | None = None
    max_episode_steps: int | None = None
    drop_unobserved: bool = False
    ignore_jumps: bool = False
    ignore_terminals: bool = False

    @classmethod
    def checked(
        cls,
        fields: Any,
        split: Any,
        keys: Any,
        alignment: Any,
        max_episode_steps: Any,
        **flags: Any,
    ) -> Self:
        if alignment not in (None, *ALIGNMENTS):
            raise ValueError(
                f"alignment is {' or '.join(map(repr, ALIGNMENTS))}, not {alignment!r}."
            )
        if not isinstance(split, str | None):
            raise TypeError(f"split is the name of one of the source's splits, not {split!r}.")
        if alignment and flags["drop_unobserved"]:
            raise ValueError("alignment= leaves no row unobserved. Leave out drop_unobserved.")
        if not all(isinstance(name, str) for name in dict(keys or {}).values()):
            raise ValueError(f"keys= maps each role to the name of an array, unlike {keys!r}.")
        fields = [fields] if isinstance(fields, str) else fields
        return cls(
            fields=None if fields is None else tuple(sorted(set(map(as_key, fields)))),
            split=split,
            keys=dict(keys or {}),
            alignment=alignment,
            max_episode_steps=optional_count("max_episode_steps", max_episode_steps),
            **{name: flag(name, value) for name, value in flags.items()},  # type: ignore[arg-type]
        )

    def given(self) -> dict[str, Any]:
        usual = vars(Options())
        return {name: value for name, value in vars(self).items() if value != usual[name]}

    def for_a_survey(self) -> Self:
        """Just what shows the episodes' lengths and returns."""
        return replace(self, fields=(), with_rewards=True)

    def wants(self, key: Key) -> bool:
        always = key in _FLAG_KEYS or key in USUAL_TRAJ_KEYS
        if self.fields is None or always or (self.with_rewards and key in REWARD_KEYS):
            return True
        return any(_names(name, key) for name in self.fields)

    def picked(self, available: Mapping[Key, Value], source: object) -> dict[Key, Value]:
        for name in self.fields or ():
            if not any(_names(name, key) for key in available):
                raise ValueError(
                    f"fields= names {spell(name)}, which {source} does not have. Its fields are "
                    f"{listed([repr('.'.join(key)) for key in available])}."
                )
        picked = {key: value for key, value in available.items() if self.wants(key)}
        if OBSERVED in available and any(key[:2] == ("next", "observation") for key in picked):
            picked[OBSERVED] = available[OBSERVED]
        return picked

    def chosen(self, ids: Collection[int], source: object) -> list[int]:
        """Those of the source's episodes that are wanted, in its order."""
        if not ids and self.split is not None:
            raise ValueError(f"The split {self.split!r} of {source} is empty. Name another.")
        wanted = set(ids if self.episodes is None else self.episodes)
        if absent := sorted(wanted.difference(ids)):
            in_split = source if self.split is None else f"The split {self.split!r} of {source}"
            raise missing_episodes(in_split, absent, ids)
        return [number for number in ids if number in wanted]

    def own_split(self, splits: Mapping[str, Value], source: object) -> Value:
        if self.split is None or self.split not in splits:
            raise ValueError(
                f"{source} has no split {self.split!r}. Its splits are: "
                f"{listed(list(map(repr, splits)))}. split_dataset can make one."
            )
        return splits[self.split]


def _names(name: Key, key: Key) -> bool:
    """Whether ``name`` is that field, or a node above it."""
    return any(key[: len(each)] == each for each in spellings(name)) or name == (".".join(key),)


def episode_ids(episodes: Any) -> tuple[int, ...]:
    if isinstance(episodes, str) or not isinstance(episodes, Iterable):
        raise TypeError(
            "episodes is a list of the source's episode ids, or a function of an episode's length "
            f"and return, not {episodes!r}."
        )
    given = episodes.tolist() if hasattr(episodes, "tolist") else episodes
    if not (ids := tuple(sorted({count("Each of episodes", number, 0) for number in given}))):
        raise ValueError("episodes= is empty. For all episodes, leave it out.")
    return ids


def missing_episodes(source: object, absent: list[int], ids: Collection[int]) -> ValueError:
    return ValueError(
        f"{source} has no episode {listed(list(map(str, absent)))}. Give episodes= some of its "
        f"ids: {listed(list(map(str, ids)))}."
    )

"""A network that follows BabyAI's written missions, for `BehaviorCloning`."""

import functools
import zlib
from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rbpipe.recipes.networks import MLP

_VIEW_CELLS = 7 * 7
_CODES = 16  # Bounds each of a cell's three numbers: its object, colour and state.
_CELL_FEATURES = 8
_WORD_BUCKETS = 4096


class MissionNetwork(nn.Module):
    """Gives a logit per action from an observation's `image` and its `mission` string.

    The mission scales the features of each cell in view, which lets the network pick out the cells
    that it names. Word order is ignored, so this suits missions about a single object.

    Example:
        >>> import torch
        >>> from rbpipe.recipes.babyai import MissionNetwork
        >>> image = torch.zeros(2, 7, 7, 3, dtype=torch.uint8)
        >>> missions = ["go to the red ball", "go to a key"]
        >>> MissionNetwork()({"image": image, "mission": missions}).shape
        torch.Size([2, 7])

    Args:
        outputs: The number of actions.
        width: The size of the word and cell embeddings.
        hidden: The layer widths between the cells and the logits.
    """

    def __init__(
        self, outputs: int = 7, width: int = 32, hidden: Sequence[int] = (256, 128)
    ) -> None:
        super().__init__()
        self.words = nn.Embedding(_WORD_BUCKETS, width, padding_idx=0)
        self.codes = nn.Linear(3 * _CODES, width)
        self.cell = nn.Sequential(nn.ReLU(), nn.Linear(width, _CELL_FEATURES), nn.ReLU())
        self.head = MLP(_VIEW_CELLS * _CELL_FEATURES, outputs, hidden)
        nn.init.normal_(self.words.weight[1:], std=0.3)

    def forward(self, observation: TensorDict) -> Tensor:
        """Logits of shape `[batch, outputs]`."""
        image = observation["image"]
        sentences = [_word_ids(mission) for mission in observation["mission"]]
        words = nn.utils.rnn.pad_sequence(sentences, batch_first=True).to(image.device)
        mission = self.words(words).sum(dim=1, keepdim=True)
        codes = nn.functional.one_hot(image.flatten(1, 2).long(), _CODES).flatten(2)
        cells = self.codes(codes.to(mission.dtype)) * (1 + mission)
        return self.head(self.cell(cells).flatten(1))


@functools.lru_cache(maxsize=4096)
def _word_ids(mission: str) -> Tensor:
    """Hashing needs no vocabulary, and unlike `hash` a CRC is the same in every process."""
    ids = [1 + zlib.crc32(word.encode()) % (_WORD_BUCKETS - 1) for word in mission.split()]
    return torch.tensor(ids, dtype=torch.int64)

"""A net at the moments of its training, and the choice of the moments that are worth a picture."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import nn

from retroprop.networks.inspection import apply_masks, inspect
from retroprop.networks.preserving import copy_of
from retroprop.training.run import Run


class RecordedNets(Mapping[int, nn.Module]):
    """By update, a run's net with the weights that it had. Each look-up refills the same copy of the net."""

    def __init__(self, run: Run) -> None:
        if not isinstance(run, Run):
            raise ValueError(
                f"this takes one run from rp.train, or both.delta from rp.compare, not {type(run).__name__}"
            )
        self._net = copy_of(run.net)
        network = inspect(self._net)
        self._tensors = dict(zip([*network.parameters, *network.buffers], network.tensors, strict=True))
        self._history = run.history
        if not len(run.history.updates) or not all(name in run.history for name in self._tensors):
            raise ValueError("this run did not record its weights; train with record=['loss', 'weights']")
        weights = torch.cat([run.history[name].reshape(len(run.history.updates), -1) for name in network.parameters], 1)
        finite = weights.isfinite().all(1).tolist()  # a run that diverged ends with moments that have no picture
        self._places = {update: place for place, update in enumerate(run.history.updates.tolist()) if finite[place]}
        if not self._places:
            raise ValueError("this run had diverged at every moment that it recorded")
        self.weights = self.of(weights)  # [moments, weights]

    def of(self, record: torch.Tensor) -> np.ndarray:
        """Another record of the run, at these moments."""
        return record[list(self._places.values())].cpu().double().numpy()

    def __getitem__(self, update: int) -> nn.Module:
        for name, tensor in self._tensors.items():
            tensor.detach().copy_(self._history[name][self._places[update]])
        apply_masks(self._net)
        return self._net

    def __iter__(self) -> Iterator[int]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def telling_moments(states: Sequence[np.ndarray] | np.ndarray, count: int) -> list[int]:
    """The places of up to `count` of the states, in order. A state is any array that describes the net at a moment.

    The last and the first are chosen, and then, again and again, the one that is least like all those chosen. So a
    long plateau gets one place and a sudden change gets many, and a net that only jitters draws no attention.

    >>> telling_moments(np.array([0, 0, 0, 0, 0, 1, 2, 3, 3, 3, 3]), 4)
    [0, 5, 6, 10]
    """
    flat = np.nan_to_num(np.reshape(states, (len(states), -1)))
    chosen, distances = set[int](), np.full(len(flat), np.inf)
    while len(chosen) < min(count, len(flat)):
        place = (len(flat) - 1, 0)[len(chosen)] if len(chosen) < 2 else int(distances.argmax())
        if len(chosen) >= 2 and not distances[place]:
            break
        chosen.add(place)
        distances = np.minimum(distances, np.linalg.norm(flat - flat[place], axis=1))
    return sorted(chosen)

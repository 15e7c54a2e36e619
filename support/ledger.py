"""Which images a model has been trained on, so that no score comes from one of them."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from support import files, stored
from support.files import Case
from support.scans import Scans


class Ledger:
    """It knows an image by its checksum, under any name.

    The `spare` cases of "val" and "test" are held out only until `release`. The weights of that
    moment are kept, and the scores of those splits are theirs.
    """

    def __init__(self, state: dict[str, Any], config: dict[str, Any], spare: set[str]) -> None:
        self.state, self.spare = state, spare
        self.inherited = set(state["inherited"])
        self.seen = set(self.inherited)
        self._sums = {
            n: s.split(" ")[0] for one in config["cases"].values() for n, s in one.items()
        }

    def _checksum(self, case: Case) -> str:
        if case.name not in self._sums:  # new to a campaign's pool
            self._sums[case.name] = files.checksum(case.image)
        return self._sums[case.name] or case.name  # a synthetic case has no file

    def saw(self, cases: Iterable[Case]) -> None:
        self.seen |= {self._checksum(case) for case in cases}

    def release(self, net: nn.Module, stage: str, step: int) -> None:
        self.state["released"] = {"weights": stored.weights_of(net), "stage": stage, "step": step}

    def released(self, split: Scans) -> Scans:
        """Its cases that have joined the training."""
        return split.only(n for n in split.cases if self.state["released"] and n in self.spare)

    def new(self, split: Scans) -> Scans:
        """Its cases that the model of --init never saw."""
        cases = split.cases.values()
        return split.only(case.name for case in cases if self._checksum(case) not in self.inherited)

    def unseen(self, split: Scans) -> Scans:
        """Its cases that today's weights may be scored on."""
        return split.only(()) if self.released(split).cases else self.new(split)

"""The elastic state of a PyTorch program."""

import copy
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shoal.horovod.common.elastic import ObjectState
from shoal.horovod.common.process_sets import global_process_set
from shoal.horovod.torch.elastic.sampler import ElasticSampler
from shoal.horovod.torch.functions import broadcast_state


class TorchState(ObjectState):
    """Whatever has a `state_dict` is saved and sent by that: schedulers and scalers too."""

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **kwargs: Any
    ) -> None:
        self.model, self.optimizer = model, optimizer
        holders = {name: value for name, value in kwargs.items() if _has_state(value)}
        super().__init__(**{name: kwargs[name] for name in kwargs if name not in holders})
        vars(self).update(holders)
        self._holder_names = ["model", "optimizer", *holders]
        self._save_holders()

    def save(self) -> None:
        self._save_holders()
        super().save()

    def restore(self) -> None:
        for name, holder in self._holders().items():
            if name in self._saved_holders:
                # A copy, since an optimizer keeps the very tensors that it is given.
                saved = self._saved_holders[name]
                holder.load_state_dict(
                    saved if isinstance(holder, nn.Module) else copy.deepcopy(saved)
                )
            if isinstance(holder, nn.Module):  # They belong to a step that is being given up.
                holder.zero_grad()
        super().restore()

    def sync(self) -> None:
        for name, holder in self._holders().items():
            broadcast_state(holder, 0, f"state.{name}", global_process_set)
        self._share_out_the_samples()
        super().sync()

    def on_reset(self) -> None:
        self._share_out_the_samples()
        super().on_reset()

    def _share_out_the_samples(self) -> None:
        for holder in self._holders().values():
            if isinstance(holder, ElasticSampler):
                holder.reset()

    def _export(self) -> dict[str, Any]:
        return super()._export() | {"holders": self._saved_holders}

    def _import(self, commit: dict[str, Any]) -> None:
        self._saved_holders = commit["holders"]
        super()._import(commit)

    def _holders(self) -> dict[str, Any]:
        current = {name: getattr(self, name) for name in self._holder_names}
        return {name: holder for name, holder in current.items() if holder is not None}

    def _save_holders(self) -> None:
        self._saved_holders = {n: copy.deepcopy(h.state_dict()) for n, h in self._holders().items()}


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")

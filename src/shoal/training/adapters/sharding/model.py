"""A framework's model on shards, which is whole again wherever it is saved."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from shoal.common.units import plural
from shoal.training.adapters.sharding import hooks, libraries, refusals
from shoal.training.adapters.sharding.blocks import find_blocks, find_unshardable, outside_of
from shoal.training.data.batches import map_tensors
from shoal.training.patching import replaced
from shoal.training.replica.job_state import StepPhase
from shoal.training.run import Run
from shoal.training.state import optimizers
from shoal.training.state.shards import shard_like

_OWN = "_shoal_sharded"
_MERGES = ("merge_and_unload", "merge_adapter")
_MIXED = "mixed torch.Tensor and DTensor"
"""Torch gives this error no type of its own."""


class ShardedModel:
    def __init__(self, run: Run, model: nn.Module, leads: Callable[[], bool]) -> None:
        self._run, self._model, self._leads = run, model, leads
        self._sharding, self._is_whole = run._calls.sharding, False
        refusals.check_model(model, is_strict=run._calls.is_deterministic)
        libraries.guard()
        before, first = dict(model.named_parameters()), len(self._sharding.units)
        with hooks.unseen_by_encoder_layers(model) as inner_parts:
            self._hooks = hooks.Hooks(model, self._shard(), run.device)
            for part in dict.fromkeys(outside_of(model, inner_parts)):
                self._adapt(part)
        self.units = self._sharding.units[first:]
        self._successors = WeakIdKeyDictionary()
        for name, parameter in model.named_parameters():
            self._successors[before[name]] = parameter
            vars(parameter).update(vars(before[name]) | vars(parameter))
        vars(model)[_OWN] = self

    @staticmethod
    def find(model: nn.Module) -> "ShardedModel | None":
        return vars(model).get(_OWN)

    def prepare(self, optimizer: Optimizer) -> None:
        """The script may have made it before the model was sharded, and may load whole moments."""
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                new = group["params"][index] = self._successors.get(old, old)
                if new is not old and old in optimizer.state:
                    split = functools.partial(shard_like, model=new)
                    optimizer.state[new] = map_tensors(optimizer.state.pop(old), split, "grad_fn")
        optimizer.register_load_state_dict_pre_hook(optimizers.take_own_rows)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Round one batch, with its backward passes."""
        try:
            with self._hooks.computing():
                yield
        except RuntimeError as error:
            if _MIXED in str(error):
                raise refusals.used_outside() from error
            raise
        is_training = self._run._job.phase is StepPhase.COMPUTING
        refusals.check_weights(self._model, is_training=is_training)

    def gather(self, state: Any) -> Any:
        """All processes call it. The leader gets whole tensors, and tied ones stay so."""
        found: dict[int, Tensor] = {}
        map_tensors(state, lambda tensor: found.setdefault(id(tensor), tensor), "grad_fn")
        shards = {key: tensor for key, tensor in found.items() if isinstance(tensor, DTensor)}
        whole = self._sharding.whole_state(shards) if self._is_the_leaders() else {}
        return map_tensors(state, lambda tensor: whole.get(id(tensor), tensor), "grad_fn")

    def on_the_leader(
        self, save: Callable[..., Any], optimizer: Optimizer | None = None
    ) -> Callable[..., Any]:
        """All processes call the result. The leader then calls `save`, and meanwhile finds whole
        weights on its CPU in the model, and whole moments in the optimizer's `state_dict`."""

        @functools.wraps(save)
        def whole(*args: Any, **kwargs: Any) -> Any:
            if self._is_whole:
                return save(*args, **kwargs)
            if not self._is_the_leaders():
                return None
            with contextlib.ExitStack() as stack:
                stack.enter_context(replaced(self, _is_whole=True))
                for part, parameters in self._whole_parameters():
                    stack.enter_context(replaced(part, _parameters=parameters))
                if optimizer:
                    state = self._sharding.whole_state(optimizer.state_dict())
                    stack.enter_context(replaced(optimizer, state_dict=lambda: state))
                return save(*args, **kwargs) if self._leads() else None

        return whole

    def _is_the_leaders(self) -> bool:
        """Whether this process is of the leader's replica."""
        is_so: bool = self._sharding.shards.first("saving the model", self._leads(), bool)
        return is_so

    def _whole_parameters(self) -> Iterator[tuple[nn.Module, dict[str, Any]]]:
        whole: dict[Tensor | None, Tensor] = {}
        for name, shard in self._model.named_parameters():
            is_wanted = isinstance(shard, DTensor) and self._is_saved(name, shard)
            if is_wanted and (values := self._sharding.whole(shard)) is not None:
                whole[shard] = nn.Parameter(values, shard.requires_grad)
        for part in self._model.modules():
            yield part, {name: whole.get(p, p) for name, p in part._parameters.items()}

    def _is_saved(self, name: str, parameter: Tensor) -> bool:
        """PEFT saves none of the frozen weights in the blocks, which are nearly all."""
        adapters = getattr(self._model, "peft_config", None)
        is_own = not adapters or not adapters.keys().isdisjoint(name.split("."))
        is_in_the_root = any(parameter is own for own in self.units[-1].parameters)
        return is_own or parameter.requires_grad or parameter.ndim < 2 or is_in_the_root

    def _shard(self) -> list[nn.Module]:
        run, model = self._run, self._model
        blocks, whole = find_blocks(model), find_unshardable(model)
        for part in (*blocks, model):
            kind = type(part)
            run.shard(part, ignored_params=set(whole))
            for name in ("__name__", "__qualname__", "__module__"):  # Libraries go by them.
                setattr(type(part), name, getattr(kind, name))
        model.to(run.device)
        if self._leads():
            rest = sum(parameter.numel() for parameter in self._sharding.units[-1].parameters)
            run._note(
                f"the model is sharded in {plural(len(blocks), 'block')}, with {rest:,} of its "
                f"{sum(p.numel() for p in model.parameters()):,} values outside them"
            )
            if whole:
                example = next(iter(whole.values()))
                run._note(f"each process holds all of {plural(len(whole), 'weight')}: {example}")
        return blocks

    def _adapt(self, part: Any) -> None:
        """One that is in no block."""
        if part is self._model or next(part.parameters(), None) is not None:
            self._hooks.watch(part)
        if hasattr(type(part), "save_pretrained"):
            vars(part)["save_pretrained"] = self.on_the_leader(part.save_pretrained)
        if hasattr(type(part), "merge_and_unload"):
            vars(part).update(dict.fromkeys(_MERGES, refusals.refuse_to_merge))

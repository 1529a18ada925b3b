"""Loading an optimizer so that its state follows each parameter's name.

PyTorch matches state to parameters by position, and a script that builds its groups from a set
lists them in another order in each process.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shoal.training.state.shards import shard_like


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def regroup(optimizer: Optimizer, groups: list[list[str]], by_name: Mapping[str, Tensor]) -> None:
    """Gives it the job's groups, in the job's order. A group that the job has added is added."""
    own = optimizer.param_groups
    del own[len(groups) :]
    own += [{"params": []} for _ in groups[len(own) :]]
    for group, names in zip(own, groups, strict=True):
        group["params"][:] = [by_name[name] for name in names]


def take_own_rows(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Of a state that was saved whole, for parameters that are sharded now."""
    for index, parameter in enumerate(parameters_of(optimizer)):
        moments = state.get("state", {}).get(index, {})
        for key, value in moments.items():
            if isinstance(value, Tensor):
                moments[key] = shard_like(value, parameter)


def load(optimizer: Optimizer, state: dict[str, Any]) -> None:
    take_own_rows(optimizer, state)
    optimizer.load_state_dict(state)
    # torch casts state to its parameter's type, which the original need not have had.
    for index, parameter in enumerate(parameters_of(optimizer)):
        for key, value in state.get("state", {}).get(index, {}).items():
            # A wrapper may keep that state in another optimizer.
            cast = optimizer.state.get(parameter, {}).get(key)
            if isinstance(value, Tensor) and isinstance(cast, Tensor):
                optimizer.state[parameter][key] = value.to(cast.device)

"""Which parts of a model are gathered together, and which weights stay whole."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The layers of its lists: those that `_no_split_modules` names, or else those of a repeated
    class. One that shares a weight with another part is left to the model itself."""
    blocks = dict.fromkeys(_candidates(model, set()))
    owners: dict[Tensor, set[nn.Module]] = defaultdict(set)
    rest = (p for part in outside_of(model, blocks) for p in part.parameters(recurse=False))
    for parameter in rest:
        owners[parameter].add(model)
    for block in blocks:
        for parameter in block.parameters():
            owners[parameter].add(block)
    return [block for block in blocks if all(len(owners[p]) == 1 for p in block.parameters())]


def outside_of(module: nn.Module, parts: Container[nn.Module]) -> Iterator[nn.Module]:
    """Its modules that lie neither in those parts nor in a sharded one."""
    yield module
    for child in module.children():
        if child not in parts and not isinstance(child, FSDPModule):
            yield from outside_of(child, parts)


def find_unshardable(model: nn.Module) -> dict[Tensor, str]:
    """Each with its name and the reason. FSDP2 refuses some, and would train the others wrongly."""
    found = {}
    for prefix, module in model.named_modules():
        for name, weight in module.named_parameters(prefix, recurse=False):
            reasons = {
                "is quantized or of a class of its own": type(weight) is not nn.Parameter
                or not weight.is_floating_point(),
                "is not contiguous": not weight.is_contiguous(),
                "has a hook": weight._backward_hooks or weight._post_accumulate_grad_hooks,
                "has a sparse gradient": getattr(module, "sparse", None) is True,
            }
            reason = next(filter(reasons.get, reasons), None)
            if reason and not isinstance(weight, DTensor):
                found[weight] = f"{name} {reason}"
    return found


def _candidates(module: nn.Module, named: set[str]) -> Iterator[nn.Module]:
    named = set(getattr(module, "_no_split_modules", None) or ()) | named
    is_a_list = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(map(type, module.children()))
    for child in module.children():
        if isinstance(child, FSDPModule) or next(child.parameters(), None) is None:
            continue
        is_repeated = type(child).__name__ in named if named else kinds[type(child)] > 1
        is_a_layer = is_a_list and is_repeated and type(child).forward is not nn.Module.forward
        if is_a_layer and type(child) is not nn.Sequential:
            yield child
        else:
            yield from list(_candidates(child, named)) or [child] * is_a_layer

import pytest
import torch

from shoal.training.adapters.fused import fuse_whole_rows_only


def train(values, gradients):
    parameter = torch.nn.Parameter(values.clone())
    optimizer = torch.optim.AdamW([parameter], 0.01, fused=True)
    fuse_whole_rows_only(optimizer)
    for gradient in gradients:
        parameter.grad = gradient.clone()
        optimizer.step()
    assert [group["fused"] for group in optimizer.state_dict()["param_groups"]] == [True]
    return parameter.detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row", [(), (37,), (128,)])
def test_rows_get_the_same_bits_alone_as_together(row, dtype):
    draw = torch.Generator().manual_seed(0)
    values, *gradients = torch.randn(5, 67, *row, generator=draw).to(dtype)
    apart = [train(values[n : n + 1], [g[n : n + 1] for g in gradients]) for n in range(67)]
    whole = train(values, gradients)
    assert torch.equal(whole, torch.cat(apart)) and not torch.equal(whole, values)

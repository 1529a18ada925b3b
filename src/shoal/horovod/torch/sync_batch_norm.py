"""Batch normalization by the statistics of all ranks' batches together."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from shoal.errors import UsageError
from shoal.horovod.common import basics
from shoal.horovod.common.calls import Sum
from shoal.horovod.torch.mpi_ops import allreduce


class SyncBatchNorm(_BatchNorm):
    """On the CPU as well, and the ranks' batches may differ in size."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise UsageError(f"SyncBatchNorm needs at least 2 dimensions, and got {input.ndim}")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or basics.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _moments(values)
        if self.running_mean is not None and self.running_var is not None:
            assert self.num_batches_tracked is not None
            self.num_batches_tracked += 1
            weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            unbiased = variance * count / (count - 1).clamp(min=1)
            for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                running.lerp_(new.detach().to(running.dtype), weight)
        per_channel = (-1, *[1] * (input.ndim - 2))
        scale = (variance + self.eps).rsqrt().to(values.dtype)
        result = (values - mean.to(values.dtype).view(per_channel)) * scale.view(per_channel)
        if self.affine:
            result = result * self.weight.view(per_channel) + self.bias.view(per_channel)
        return result.to(input.dtype)


def _moments(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each channel, over all ranks. In double precision, one round of sums is enough."""
    across = [0, *range(2, values.ndim)]
    count = values.numel() // values.shape[1]
    if count:
        variance, mean = (
            moment.double() for moment in torch.var_mean(values, across, correction=0)
        )
    else:
        variance = mean = values.sum(across).double()
    own = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * count
    total, first, second = allreduce(own, name="SyncBatchNorm", op=Sum)
    return total, first / total, (second / total - (first / total) ** 2).clamp(min=0)

"""`horovod.torch.elastic`."""

from shoal.horovod.common.elastic import ObjectState, State, run
from shoal.horovod.torch.elastic.sampler import ElasticSampler
from shoal.horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]

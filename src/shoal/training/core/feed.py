"""The micro-batches of one loop: which samples they hold, and loading them ahead of their turn."""

import itertools
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from shoal.distributed.plan import make_plan
from shoal.training.checks.data_check import Reload
from shoal.training.core.calls import Calls
from shoal.training.core.loop_spec import LoopSpec
from shoal.training.data import batches
from shoal.training.data.loader import Fetcher, Loader, LoadRequest
from shoal.training.data.sources import GlobalBatch
from shoal.training.state.progress import DATA_DIGEST, OBJECTS_DIGEST, Signature


class Feed:
    def __init__(self, calls: Calls, spec: LoopSpec, fetcher: Fetcher) -> None:
        self._calls, self._manager, self._spec = calls, calls.manager, spec
        self._source, self._dataset = spec.open(fetcher.dataset, calls.seed), fetcher.dataset
        self._loader = Loader(fetcher, spec.num_workers, calls.device, calls.manager.link.note)
        self.steps_per_epoch = self._source.steps_per_epoch
        self.passes_per_step = 1
        """As of the last step."""
        self._batch: GlobalBatch

    @property
    def samples(self) -> int:
        return len(self._batch.numbers)

    @property
    def micro_batches(self) -> int:
        return self._count(self._batch)

    @property
    def ends_epoch(self) -> bool:
        return self._batch.ends_epoch

    def describe(self) -> Signature:
        """Equal weights do not prove equal data, so this loads one micro-batch to compare."""
        spec, first = self._spec, self._source.batch_at(0, 0)
        probe = LoadRequest.of(first, spec.batch_size, 0, (self._calls.seed, "probe"))
        digest = self._loader.digest(probe)
        shared = ("batch_size", "global_batch_size", "shuffle", "drop_last", "epochs", "max_steps")
        signature = {name: str(getattr(spec, name)) for name in shared}
        if first.samples is None:
            signature["the dataset's length"] = str(len(self._dataset))
        return signature | {DATA_DIGEST if digest.is_plain else OBJECTS_DIGEST: digest.value}

    def seek(self) -> None:
        """To the job's current step."""
        progress = self._manager.job.progress
        self._batch = self._source.batch_at(progress.epoch, progress.offset)

    def request(self, index: int, repeat: int) -> LoadRequest:
        return self._request(self._manager.job.progress.step, self._batch, index, repeat)

    def load(self, request: LoadRequest, index: int) -> Any:
        batch = self._loader.get(request, self._forecast(request.repeat, index))
        if index == 0 and self._calls.data_check.is_due:
            self._calls.data_check.original = batches.digest(batch).value
        return batches.to_device(batch, self._calls.device)

    def reload(self, request: LoadRequest) -> Reload:
        return self._calls.data_check.reload(self._loader, request)

    def close(self) -> None:
        self._loader.close()

    def _request(self, step: int, batch: GlobalBatch, index: int, repeat: int) -> LoadRequest:
        key = self._calls.seed, "load", step, index
        return LoadRequest.of(batch, self._spec.batch_size, index, key, repeat)

    def _forecast(self, repeat: int, index: int) -> Iterator[LoadRequest]:
        """What this replica will load after micro-batch `index`, if nothing changes."""
        manager = self._manager
        progress, after = replace(manager.job.progress), (repeat, index)
        batch: GlobalBatch | None = self._batch
        while batch and not self._spec.is_done(progress):
            share = make_plan(self._count(batch), manager.paces).shares[manager.rank]
            for place in itertools.product(range(max(self.passes_per_step, repeat + 1)), share):
                if place > after:
                    yield self._request(progress.step, batch, place[1], place[0])
            if not share:
                return
            progress.finish_step(ends_epoch=batch.ends_epoch)
            batch, after = self._source.peek(progress.epoch, progress.offset), (0, -1)

    def _count(self, batch: GlobalBatch) -> int:
        return -(-len(batch.numbers) // self._spec.batch_size)

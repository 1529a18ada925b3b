"""`run.evaluate`: batches dealt out to the replicas, and means that do not depend on the deal."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from shoal.common.control.progress_page import Activity
from shoal.distributed.topic import Evaluating
from shoal.errors import UsageError
from shoal.training.core.calls import Calls
from shoal.training.core.draws import Draws
from shoal.training.data import seeding
from shoal.training.data.batches import to_device
from shoal.training.data.loader import Fetcher, LoadRequest
from shoal.training.data.streams import StreamReader
from shoal.training.replica.manager import RedoError
from shoal.training.state.buffers import Buffers

_Result = tuple[int, dict[str, float]]
"""A batch's size and means."""


def evaluate(
    calls: Calls,
    fetcher: Fetcher,
    measure: Callable[[Any], Mapping[str, Any]],
    batch_size: int,
    draws: Draws,
) -> dict[str, float]:
    manager, job, seed, device = calls.manager, calls.manager.job, calls.seed, calls.device
    models, buffers = list(job.state.modules.values()), Buffers(job.state, device)
    length = None if isinstance(fetcher.dataset, IterableDataset) else len(fetcher.dataset)
    topic = Evaluating(job.progress.step, length, batch_size)
    done: dict[int, _Result] = {}
    with job.evaluating(), seeding.preserved(), _in_eval_mode(models), torch.no_grad():
        buffers.remember()
        while True:
            share = []
            for index, request in enumerate(_requests(fetcher.dataset, batch_size, seed)):
                if index % manager.size != manager.rank:
                    continue
                if index not in done:
                    with manager.link.progress_page.doing(Activity.LOADING_DATA):
                        batch = to_device(fetcher.load(request), device)
                    with (
                        manager.link.progress_page.doing(Activity.COMPUTING_A_BATCH),
                        draws.keyed("evaluate", index),
                    ):
                        done[index] = len(request.numbers), _as_floats(measure(batch))
                    buffers.restore()
                share.append(done[index])
            try:
                return manager.run_round(topic, share, _means, (list[_Result], dict[str, float]))
            except RedoError:
                continue


def _requests(dataset: Any, size: int, seed: int) -> Iterator[LoadRequest]:
    if not isinstance(dataset, IterableDataset):
        for start in range(0, len(dataset), size):
            numbers = range(start, min(start + size, len(dataset)))
            yield LoadRequest((seed, "load to evaluate", start), numbers, None)
        return
    reader = StreamReader(dataset, size, (seed, "stream to evaluate"), epoch=None, stride=size)
    for start in itertools.count(0, size):
        if not (samples := reader.read()):
            return
        yield LoadRequest(
            (seed, "load to evaluate", start), range(start, start + len(samples)), samples
        )


def _as_floats(metrics: Any) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            "the function given to run.evaluate must return a dict of single numbers, each a mean "
            f"over its batch ({error})"
        ) from error


def _means(shares: list[list[_Result]]) -> dict[str, float]:
    results = [result for share in shares for result in share]
    if not results:
        raise UsageError("the dataset is empty")
    means = {}
    for name in sorted({name for _, metrics in results for name in metrics}):
        found = [(size, metrics[name]) for size, metrics in results if name in metrics]
        terms = [size * mean for size, mean in found]
        # An exact sum is the same in any order, and so is one of infinities.
        total = math.fsum(terms) if all(map(math.isfinite, terms)) else sum(terms)
        means[name] = total / sum(size for size, _ in found)
    return means


@contextlib.contextmanager
def _in_eval_mode(models: Iterable[nn.Module]) -> Iterator[None]:
    modes = [(part, part.training) for model in models for part in model.modules()]
    for model in models:
        model.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training

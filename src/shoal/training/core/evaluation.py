"""`run.evaluate` and `run.predict`: batches that are dealt out to the replicas, with results that
do not depend on the deal."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from shoal.common.control.progress_page import Activity
from shoal.distributed.topic import Evaluating
from shoal.errors import UsageError
from shoal.training.core import predictions
from shoal.training.core.calls import Calls
from shoal.training.core.draws import Draws
from shoal.training.core.predictions import Prediction
from shoal.training.data import seeding
from shoal.training.data.inputs import Data
from shoal.training.data.loader import Fetcher, Loader, LoadRequest
from shoal.training.data.parts import Part
from shoal.training.data.samplers import Sampler
from shoal.training.data.stream_reader import StreamReader
from shoal.training.replica.manager import RedoError, ReplicaManager
from shoal.training.state.buffers import Buffers
from shoal.training.state.encoded import Encoded

R = TypeVar("R")
V = TypeVar("V")

_Means = tuple[int, dict[str, float]]
"""With the batch's size."""


def evaluate(
    calls: Calls, data: Data, measure: Callable[[Any], Mapping[str, Any]], draws: Draws
) -> dict[str, float]:
    def compute(_: int, part: Part, batch: Any) -> _Means:
        return len(part), _as_floats(measure(batch))

    with _in_eval_mode(calls.manager.job.state.modules.values()):
        return _spread(calls, data, draws, compute, _means, (_Means, dict[str, float]))


def predict(calls: Calls, data: Data, function: Callable[[Any], Any], draws: Draws) -> Any:
    def compute(_: int, part: Part, batch: Any) -> Prediction:
        return Prediction.of(part, function(batch), is_prebatched=data.is_prebatched)

    kinds = Prediction, list[Prediction]
    with _in_eval_mode(calls.manager.job.state.modules.values()):
        return predictions.join(_spread(calls, data, draws, compute, list, kinds))


def gather(
    calls: Calls, data: Data, function: Callable[[int, Any], Any], draws: Draws, limit: int | None
) -> list[Encoded]:
    """What `function(index, batch)` gives for each of the first `limit` batches. Whoever calls it
    sets the modules' modes and turns the gradients off."""

    def compute(index: int, _: Part, batch: Any) -> Encoded:
        return Encoded.of(function(index, batch), "a batch's")

    return _spread(calls, data, draws, compute, list, (Encoded, list[Encoded]), limit)


def _spread(
    calls: Calls,
    data: Data,
    draws: Draws,
    compute: Callable[[int, Part, Any], R],
    combine: Callable[[list[R]], V],
    kinds: tuple[Any, Any],
    limit: int | None = None,
) -> V:
    """`combine` runs on the leader, with each batch's result in order."""
    manager, job, page = calls.manager, calls.manager.job, calls.manager.link.progress_page
    buffers, workers = Buffers(job.state, calls.device), 0 if data.is_a_stream else data.num_workers
    loader = Loader(Fetcher(data), workers, calls.device, manager.link.note)
    done: dict[int, R] = {}

    def decide(shares: list[dict[int, R]]) -> V:
        if not (results := {index: found for share in shares for index, found in share.items()}):
            raise UsageError("the dataset is empty; give one with at least one sample")
        return combine([results[index] for index in sorted(results)])

    with contextlib.ExitStack() as stack:
        stack.callback(loader.close)
        stack.callback(job.state.reshard)
        stack.enter_context(job.evaluating())
        stack.enter_context(seeding.preserved())
        buffers.remember()
        while True:
            requests, order = _requests(data, calls.seed)
            own = _own_tasks(itertools.islice(enumerate(requests), limit), manager)
            waiting: Iterable[tuple[int, LoadRequest]] = (
                task for task in own if task[0] not in done
            )
            listed = list(waiting) if workers else []
            for turn, (index, request) in enumerate(listed or waiting):
                with page.doing(Activity.LOADING_DATA):
                    upcoming = (listed[later][1] for later in range(turn + 1, len(listed)))
                    batch = data.place(loader.get(request, upcoming), calls.device)
                with page.doing(Activity.COMPUTING_A_BATCH), draws.keyed("evaluate", index):
                    done[index] = compute(index, request.part, batch)
                buffers.restore()
            length = None if data.is_a_stream else len(data.dataset)
            topic = Evaluating(job.progress.step, length, data.batch_size, order, combine is list)
            with contextlib.suppress(RedoError):
                return manager.run_round(topic, done, decide, (dict[int, kinds[0]], kinds[1]))  # type: ignore[valid-type]


def _own_tasks(tasks: Iterator[R], manager: ReplicaManager) -> Iterator[R]:
    """The processes of a replica must take equally many, so the last may repeat the first's."""
    shard, shards = manager.shards.rank, manager.shards.size
    waves = iter(lambda: list(itertools.islice(tasks, shards)), [])
    for wave in itertools.islice(waves, manager.rank, None, manager.size):
        yield wave[shard if shard < len(wave) else 0]


def _requests(data: Data, seed: int) -> tuple[Iterable[LoadRequest], int]:
    """With a checksum of a sampler's order."""
    size, key = data.batch_size, (seed, "load to evaluate")
    if data.is_a_stream:
        return _read(data, seed), 0
    if data.loader is None:
        everything = range(len(data.dataset))
        return (
            LoadRequest((*key, n), Part(everything[n : n + size])) for n in everything[::size]
        ), 0
    reader = Sampler(data.loader).read(1024, (seed, "sampler to evaluate"), None)
    parts: list[Part] = list(itertools.chain.from_iterable(iter(reader.read, [])))
    starts = itertools.accumulate(map(len, parts), initial=0)
    requests = [LoadRequest((*key, n), part) for n, part in zip(starts, parts, strict=False)]
    return requests, seeding.digest(repr([part.keys for part in parts]).encode())


def _read(data: Data, seed: int) -> Iterator[LoadRequest]:
    size = data.batch_size
    reader = StreamReader(data.dataset, size, (seed, "stream to evaluate"), epoch=None, stride=size)
    for start in itertools.count(0, size):
        if len(samples := reader.read()) < data.unit:
            return
        part = Part(range(start, start + len(samples)), samples)
        yield LoadRequest((seed, "load to evaluate", start), part)


def _as_floats(metrics: Any) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            "the function given to run.evaluate must return a dict of single numbers, each a mean "
            f"over its batch ({error})"
        ) from error


def _means(results: list[_Means]) -> dict[str, float]:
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
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training

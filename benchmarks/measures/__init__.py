"""The registry. A measure takes the number of repeats and returns its rows of the table.

The first line of its docstring is its entry in `--help`.
"""

from collections.abc import Callable, Iterable

from benchmarks.measures import (
    autoscale,
    churn,
    frameworks,
    joining,
    listing,
    memory,
    page,
    prediction,
    resize,
    scale,
    shards,
    slow_link,
    state,
    throughput,
    traffic,
    verification,
)
from benchmarks.report import Row

MEASURES: dict[str, Callable[[int], Iterable[Row]]] = {
    "mlp": throughput.mlp,
    "cnn": throughput.cnn,
    "gpt2": throughput.gpt2,
    "horovod": throughput.horovod,
    "frameworks": frameworks.speed,
    "accumulate": frameworks.memory,
    "shards": shards.speed,
    "shards-memory": shards.memory,
    "straggler": throughput.straggler,
    "resize": resize.measure,
    "torchrun": resize.torchrun,
    "freeze": resize.freeze,
    "churn": churn.measure,
    "transfer": state.transfer,
    "checkpoint": state.checkpoint,
    "streams": joining.streams,
    "lora": joining.lora,
    "memory": memory.measure,
    "bytes": traffic.measure,
    "link": slow_link.throughput,
    "link-bytes": slow_link.traffic,
    "link-gaps": slow_link.changes,
    "model": prediction.clusters,
    "model-check": prediction.check,
    "autoscale": autoscale.measure,
    "verify": verification.measure,
    "list": listing.measure,
    "ui": page.measure,
    "coordinator": scale.measure,
}

"""`Trainer.evaluation_loop` over all replicas.

They share out the calls of `prediction_step`. Trainer's own loop then runs on every replica over
the gathered results, so its options and `compute_metrics` work as they always do.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.state import GradientState
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import EvalLoopOutput

from shoal.training.adapters.dependence import refuse_dependence
from shoal.training.adapters.transformers.trainer import AdaptedTrainer, data_of_prepared
from shoal.training.adapters.virtual_devices import PerDevice
from shoal.training.core import evaluation
from shoal.training.core.draws import Draws
from shoal.training.patching import replaced
from shoal.training.state.encoded import Encoded


def evaluate(
    adapted: AdaptedTrainer,
    real: Callable[..., Any],
    dataloader: Any,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> Any:
    adapter, trainer = adapted.adapter, adapted.trainer
    if not adapter.driver:
        adapted.shard()
    only_loss = prediction_loss_only
    only_loss = trainer.args.prediction_loss_only if only_loss is None else only_loss
    step, preprocess = trainer.prediction_step, trainer.preprocess_logits_for_metrics

    def predict(_: int, inputs: Any) -> dict[str, Any]:
        # `batch_eval_metrics` hands on whole inputs, and otherwise the main one is enough.
        main, size = getattr(trainer.model, "main_input_name", "input_ids"), find_batch_size(inputs)
        wanted = list(inputs) if trainer.args.batch_eval_metrics else [main]
        kept = {k: inputs[k] for k in wanted if "inputs" in trainer.args.include_for_metrics}
        with adapter.computing(), adapted.recording() as record:
            loss, logits, labels = step(trainer.model, inputs, only_loss, ignore_keys=ignore_keys)
            if preprocess and logits is not None:
                logits = preprocess(logits, labels)
        return record | {"size": size, "inputs": kept, "result": (loss, logits, labels)}

    def gather(draws: Draws) -> list[Encoded]:
        data = data_of_prepared(dataloader)
        records = evaluation.gather(adapter.calls, data, predict, draws, None)
        adapter.notice_the_leader()
        return records

    effects: list[dict[str, Any]] = []

    def run(draws: Draws) -> Any:
        replay = _Replay(adapted, dataloader, functools.partial(gather, draws), effects)
        with replaced(trainer, prediction_step=replay.step, preprocess_logits_for_metrics=None):
            output = real(trainer, replay, description, only_loss, ignore_keys, metric_key_prefix)
        trainer.callback_handler.eval_dataloader = dataloader
        return output

    if driver := adapter.driver:
        return run(driver.draws)
    live: list[Any] = []

    def run_and_summarize(draws: Draws) -> tuple[Any, ...]:
        live.append(output := run(draws))
        # Predictions can be huge, and a script that has its metrics seldom looks at them.
        is_needed = description == "Prediction" or trainer.compute_metrics is None
        return tuple(output) if is_needed else (None, None, *output[2:]), effects

    if not adapter.holds(trainer.model):
        adapter.track(model=trainer.model)
    adapter.on_leading(adapted.reporting.take_over)
    fields, recorded_effects = adapter.call("trainer.evaluate", run_and_summarize)
    if live:
        return live[0]
    trainer.model.eval()
    for record in recorded_effects:  # A subclass may make more metrics of them.
        adapted.replay(record)
    return EvalLoopOutput(*fields)


class _Replay(PerDevice):
    """A loader of stand-ins for the batches. It gathers their results when the loop asks for the
    first, by when that has put the model in eval mode and in its precision."""

    def __init__(
        self,
        adapted: AdaptedTrainer,
        loader: Any,
        gather: Callable[[], list[Encoded]],
        effects: list[dict[str, Any]],
    ) -> None:
        """It adds to `effects` what the batches have done to the trainer."""
        super().__init__(loader, 1)
        self._adapted, self._gather, self._effects = adapted, gather, effects
        self._record: dict[str, Any] = {}
        # Accelerate reads these two, to cut the last batch's repeated loss down to its size.
        self.end_of_dataloader, self.remainder = False, -1

    def __iter__(self) -> Iterator[dict[str, Any]]:
        records, args = self._gather()[::-1], self._adapted.trainer.args
        GradientState()._add_dataloader(self)
        while records:
            record = self._record = records.pop().decode(args.device)
            size = record["size"] or 0
            self.end_of_dataloader, self.remainder = not records, size % args.eval_batch_size
            yield record["inputs"] or {"rows": torch.empty(size, 0)}
        GradientState()._remove_dataloader(self)

    def step(self, *_: Any, **__: Any) -> Any:
        self._adapted.replay(self._record)
        if self._record["changes"]:
            self._effects.append({"changes": self._record["changes"], "logs": [], "wishes": []})
        if self.end_of_dataloader:
            refuse_dependence(self._adapted.effects, [each["changes"] for each in self._effects])
        return self._record["result"]

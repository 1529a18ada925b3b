"""The models, each with synthetic data of the right shape."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.plan import WAITING, Model

SAMPLES = 1024
FEATURES = 784
CLASSES = 10
TOKENS_PER_SAMPLE = 64
# Hidden widths that come to the number of parameters in the name.
MLP_WIDTHS = {"mlp-1m": [700] * 2, "mlp-10m": [1700] * 4, "mlp-100m": [3712] * 8}


@dataclass(frozen=True)
class Task:
    model: nn.Module
    inputs: Tensor
    targets: Tensor
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor]


def build(name: Model) -> Task:
    if name == "distilgpt2":
        return _distilgpt2()
    labels = torch.randint(CLASSES, (SAMPLES,))
    if name == "waiting":
        layers = (_WaitingLayer(WAITING.width, WAITING.width, False) for _ in range(WAITING.layers))
        inputs = torch.randn(SAMPLES, WAITING.width)
        return Task(nn.Sequential(*layers), inputs, labels, _classifier_loss)
    if name == "transformer":
        return Task(
            _transformer(), torch.randn(SAMPLES, TOKENS_PER_SAMPLE, 8), labels, _classifier_loss
        )
    if name == "cnn":
        cnn = import_module("examples.mnist").Net()
        return Task(cnn, torch.randn(SAMPLES, 1, 28, 28), labels, _classifier_loss)
    return Task(_mlp(MLP_WIDTHS[name]), torch.randn(SAMPLES, FEATURES), labels, _classifier_loss)


class _WaitingLayer(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        time.sleep(WAITING.forward)
        outputs = super().forward(inputs)
        outputs.register_hook(lambda _: time.sleep(WAITING.backward))  # type: ignore[no-untyped-call]
        return inputs + outputs.tanh()


def _mlp(widths: list[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([FEATURES, *widths]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], CLASSES))


def _transformer(width: int = 768, layers: int = 6) -> nn.Module:
    """42M parameters."""
    blocks = (
        nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True) for _ in range(layers)
    )
    head = nn.Flatten(), nn.Linear(TOKENS_PER_SAMPLE * width, CLASSES)
    return nn.Sequential(nn.Linear(8, width), *blocks, *head)


def _distilgpt2() -> Task:
    # Imported here, since it costs every other model's launch seconds.
    transformers = import_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(model.config.vocab_size, (SAMPLES, TOKENS_PER_SAMPLE))
    return Task(model, tokens, tokens, _language_loss)


def _classifier_loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(model(inputs), targets)


def _language_loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=inputs, labels=targets, use_cache=False).loss
    return loss

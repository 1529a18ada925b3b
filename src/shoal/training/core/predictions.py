"""Joining what a function has returned for each batch into one result for the whole dataset."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from shoal.errors import UsageError
from shoal.training.data.parts import Part
from shoal.training.state.encoded import Encoded

_NAME = "what run.predict's function returned"


class Prediction(Struct, array_like=True):
    numbers: list[int]
    """Of the batch's samples, if the dataset numbers them."""
    output: Encoded

    @classmethod
    def of(cls, part: Part, output: Any, *, is_prebatched: bool) -> "Prediction":
        is_numbered = part.numbers is part.keys and not is_prebatched
        return cls(
            list(part.keys) if is_numbered else [],
            Encoded.of(_plain(output, None if is_prebatched else len(part)), _NAME),
        )


def join(predictions: list[Prediction]) -> Any:
    """In the dataset's order, whatever the order of the batches."""
    numbers = [number for prediction in predictions for number in prediction.numbers]
    rows = None if numbers == sorted(numbers) else np.argsort(numbers, kind="stable").tolist()
    return _join([prediction.output.decode() for prediction in predictions], rows, _NAME)


def _plain(output: Any, samples: int | None) -> Any:
    if isinstance(output, Mapping):
        return {key: _plain(value, samples) for key, value in output.items()}
    if isinstance(output, tuple):
        return tuple(_plain(value, samples) for value in output)
    if isinstance(output, Tensor | np.ndarray) and output.ndim == 0:
        raise UsageError(
            f"{_NAME} is one number for a whole batch; return a row for each sample, or use "
            "run.evaluate for a mean"
        )
    if not isinstance(output, Tensor | np.ndarray | list | None):
        raise UsageError(
            f"{_NAME} is a {type(output).__name__}; return a tensor or a list with an entry for "
            "each sample, or a tuple or dict of those"
        )
    if isinstance(output, list) and samples not in (None, len(output)):
        raise UsageError(
            f"{_NAME} is a list of {len(output)} for a batch of {samples}; a list has an entry for "
            "each sample, so return a tuple for several results"
        )
    is_text = isinstance(output, np.ndarray) and output.dtype.kind in "OUS"
    return np.asarray(output).tolist() if is_text else output


def _join(outputs: Sequence[Any], rows: list[int] | None, name: str) -> Any:
    first = outputs[0]
    if other := next((form for form in map(_form, outputs) if form != _form(first)), None):
        raise UsageError(
            f"{name} is {_form(first)} for one batch, and {other} for another; pad it to one "
            "shape, or return a list with an entry for each sample"
        )
    if isinstance(first, dict):
        return {key: _join([o[key] for o in outputs], rows, f"{key} in {name}") for key in first}
    if isinstance(first, tuple):
        return tuple(_join(column, rows, name) for column in zip(*outputs, strict=True))
    if first is None:
        return None
    whole: Any
    if isinstance(first, list):
        whole = list(itertools.chain.from_iterable(outputs))
    else:
        whole = torch.cat(list(outputs)) if isinstance(first, Tensor) else np.concatenate(outputs)
    if rows is None:
        return whole
    if len(whole) != len(rows):
        raise UsageError(
            f"{name} has {len(whole)} rows for {len(rows)} samples, so it cannot be put in the "
            "dataset's order; return a list with an entry for each sample"
        )
    return [whole[row] for row in rows] if isinstance(whole, list) else whole[rows]


def _form(output: Any) -> str:
    if isinstance(output, Tensor | np.ndarray):
        return f"a {type(output).__name__} with rows of shape {list(output.shape[1:])}"
    if isinstance(output, dict):
        return f"a dict of {sorted(map(str, output))}"
    return (
        f"a tuple of {len(output)}" if isinstance(output, tuple) else f"a {type(output).__name__}"
    )

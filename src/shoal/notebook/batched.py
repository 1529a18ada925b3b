"""Keras' datasets, whose items are batches already."""

import sys
from typing import Any

from shoal.errors import UsageError


class _Samples:
    """Those of an ImageDataGenerator's iterator, each with its augmentation."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __len__(self) -> int:
        return int(self._iterator.n)

    def __getitem__(self, index: int) -> Any:
        import keras
        import numpy as np

        batch = self._iterator._get_batches_of_transformed_samples(np.array([index]))
        return keras.tree.map_structure(lambda part: part[0], batch)


def as_samples(dataset: Any) -> Any:
    """`train` shuffles and batches, so that the result does not depend on the workers."""
    if hasattr(dataset, "_get_batches_of_transformed_samples"):
        return _Samples(dataset)
    keras, tensorflow = sys.modules.get("keras"), sys.modules.get("tensorflow")
    if (keras and isinstance(dataset, keras.utils.PyDataset)) or (
        tensorflow and isinstance(dataset, tensorflow.data.Dataset)
    ):
        raise UsageError(
            f"train() cannot take the samples out of a {type(dataset).__name__}; datasets_function "
            "must return datasets whose items are single (x, y), or an ImageDataGenerator's flow"
        )
    return dataset

"""Lightning comes as two packages, whose classes do not mix. This is the script's one."""

import importlib
import sys
from importlib.util import find_spec
from typing import Any

from shoal.training.patching import require

VERSIONS = ">=2.6,<2.7"

_is_standalone = "lightning" not in sys.modules and (
    "pytorch_lightning" in sys.modules
    or (not find_spec("lightning") and find_spec("pytorch_lightning"))
)
require("pytorch-lightning" if _is_standalone else "lightning", VERSIONS, "lightning")
pl: Any = importlib.import_module("pytorch_lightning" if _is_standalone else "lightning.pytorch")
OTHER = "lightning.pytorch" if _is_standalone else "pytorch_lightning"

call: Any = pl.trainer.call
AutomaticOptimization: Any = pl.loops.optimization.automatic._AutomaticOptimization
EvaluationLoop: Any = pl.loops._EvaluationLoop
FitLoop: Any = pl.loops._FitLoop
PredictionLoop: Any = pl.loops._PredictionLoop
ResultCollection: Any = pl.trainer.connectors.logger_connector.result._ResultCollection
SingleDeviceStrategy: Any = pl.strategies.SingleDeviceStrategy
StepFetcher: Any = pl.loops.fetchers._DataLoaderIterDataFetcher
"""With this kind of fetcher, a loop leaves the batch to the step, and does not move it."""

MODULES_OWN = frozenset({*vars(pl.LightningModule()), "_last_time_checked", "_compiler_ctx"})
"""Attributes that belong to a process. The second is a reading of its host's clock."""

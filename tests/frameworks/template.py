"""The tests' template, with the frameworks imported too: they take far longer than a job here."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    # With this module, TensorBoard does without TensorFlow.
    sys.modules["tensorboard.compat.notf"] = type(sys)("notf")
    import lightning  # noqa: F401
    import torch.utils.tensorboard  # noqa: F401
    from transformers import BertModel, GPT2Model, Seq2SeqTrainer, T5Model  # noqa: F401
    from trl import DPOTrainer, SFTTrainer  # noqa: F401

    runpy.run_path(str(Path(__file__).parents[1] / "template.py"), run_name="__main__")

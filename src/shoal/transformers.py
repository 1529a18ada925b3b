"""Hugging Face's Trainer, resized in place and with the same bits.

python -m shoal.transformers --virtual-devices 8 train.py --its-own --flags
"""

from shoal.training.adapters.transformers.patches import install

__all__ = ["install"]

if __name__ == "__main__":
    from shoal.training.adapters.transformers.launcher import main

    main()

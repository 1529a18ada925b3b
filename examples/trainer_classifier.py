"""A vision transformer on handwritten digits, with Trainer's metrics and early stopping.

    python examples/trainer_classifier.py out
    shoal run --workers 3 -- python examples/trainer_classifier.py out

Both print the same hash. It has the data of mnist.py, and needs the demo and transformers extras.
"""

import argparse

import torch
from mnist import bundled_digits, weights_hash
from transformers import (
    EarlyStoppingCallback,
    EvalPrediction,
    Trainer,
    TrainingArguments,
    ViTConfig,
    ViTForImageClassification,
)

import shoal.transformers


def compute_metrics(prediction: EvalPrediction) -> dict[str, float]:
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def as_samples(images: torch.Tensor, labels: torch.Tensor) -> list[dict[str, torch.Tensor]]:
    return [{"pixel_values": x, "labels": y} for x, y in zip(images, labels, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify digits with Trainer.")
    parser.add_argument("output")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    shoal.transformers.install(virtual_devices=3)
    training, held_out = bundled_digits()
    shape = {"image_size": 28, "patch_size": 7, "num_channels": 1, "num_labels": 10}
    size = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    trainer = Trainer(
        ViTForImageClassification(ViTConfig(**shape, **size, num_attention_heads=4)),
        TrainingArguments(
            args.output,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=100,
            num_train_epochs=args.epochs,
            learning_rate=2e-3,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=2,
            load_best_model_at_end=True,
            metric_for_best_model="accuracy",
        ),
        train_dataset=as_samples(*training),
        eval_dataset=as_samples(*held_out),
        compute_metrics=compute_metrics,
        callbacks=[EarlyStoppingCallback(early_stopping_patience=2)],
    )
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"accuracy {trainer.state.best_metric:.3f}, weights {weights_hash(trainer.model)}")


if __name__ == "__main__":
    main()

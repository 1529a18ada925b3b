"""python with_trainer.py KIND: scripts for Trainer. $OPTIONS changes its arguments."""

import os
import random
import sys
from pathlib import Path

import datasets
import framework_rig as rig
import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{n}" for n in range(20)]
DROPOUT = rig.OPTIONS.pop("dropout", 0.1)
START_FROM = rig.OPTIONS.pop("start_from", None)
WITH_LORA = rig.OPTIONS.pop("lora", False)
draw = random.Random(0)


class Rigged(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        rig.begin_step(state.global_step)

    def on_step_end(self, args, state, control, **_):
        rig.end_step()


class Diary(hf.TrainerCallback):
    """Has a file open on the leader, and a count that steers the training."""

    def __init__(self):
        self.logs = 0

    def on_train_begin(self, args, state, control, **_):
        self.logs = 0
        if state.is_world_process_zero:
            self.file = Path(args.output_dir, "diary").open("a", buffering=1)  # noqa: SIM115

    def on_step_end(self, args, state, control, model, **_):
        with torch.no_grad():
            model.classifier.bias += 1e-3 * self.logs
        if state.is_world_process_zero:
            print(state.global_step, file=self.file)

    def on_log(self, args, state, control, **_):
        self.logs += 1


def arguments(kind=hf.TrainingArguments, **options):
    common = {
        **{"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4, "use_cpu": True},
        **{"gradient_accumulation_steps": 2, "learning_rate": 3e-3, "warmup_steps": 0.2},
        **{"logging_steps": 1, "save_steps": 3, "save_total_limit": 2, "bf16": False},
    }
    return kind(str(rig.FOLDER), **common | options | rig.OPTIONS)


def make_tokenizer():
    vocabulary = {word: n for n, word in enumerate(["pad", "end", *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, "pad"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="pad", eos_token="end")


def texts(count, ending=""):
    return [" ".join(draw.choices(WORDS, k=draw.randint(3, 9))) + ending for _ in range(count)]


def language_model():
    if name := os.environ.get("PRETRAINED"):
        drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), DROPOUT)
        return hf.GPT2LMHeadModel.from_pretrained(name, **drops), hf.AutoTokenizer.from_pretrained(
            name
        )
    config = hf.GPT2Config(
        vocab_size=22, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = DROPOUT
    return hf.GPT2LMHeadModel(config), make_tokenizer()


def sft():
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    args, (model, tokenizer) = arguments(SFTConfig, num_train_epochs=2), language_model()
    lora = LoraConfig(r=4, lora_dropout=DROPOUT, fan_in_fan_out=True, task_type="CAUSAL_LM")
    data, held_out = (datasets.Dataset.from_dict({"text": texts(count)}) for count in (77, 9))
    return SFTTrainer(
        model, args, None, data, held_out, processing_class=tokenizer, peft_config=lora
    )


def dpo():
    from peft import LoraConfig, get_peft_model
    from trl import DPOConfig, DPOTrainer

    args, (model, tokenizer) = arguments(DPOConfig, max_steps=8), language_model()
    columns = {"prompt": texts(40, " "), "chosen": texts(40, " "), "rejected": texts(40, " ")}
    data, reference = datasets.Dataset.from_dict(columns), language_model()[0]
    if WITH_LORA:  # The reference is then the model itself, with its adapter turned off.
        model, reference = get_peft_model(model, LoraConfig(r=4, fan_in_fan_out=True)), None
    return DPOTrainer(
        model,
        reference,
        args,
        train_dataset=data,
        eval_dataset=data.take(5),
        processing_class=tokenizer,
    )


def labelled(count, tokenizer):
    return [{**tokenizer(text), "label": int("w1" in text)} for text in texts(count)]


def classifier(kind=hf.Trainer):
    def compute_metrics(prediction):
        right = prediction.predictions.argmax(1) == prediction.label_ids
        return {"accuracy": right.mean(), "samples": len(right)}

    args = arguments(
        **{
            "num_train_epochs": 10,
            "eval_strategy": "steps",
            "eval_steps": 3,
            "eval_on_start": True,
        },
        **{"load_best_model_at_end": True, "report_to": "tensorboard"},
    )
    config = hf.BertConfig(
        vocab_size=22,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = DROPOUT
    model, tokenizer = hf.BertForSequenceClassification(config), make_tokenizer()
    data = labelled(59, tokenizer), labelled(13, tokenizer)
    callbacks = [hf.EarlyStoppingCallback(5, 10.0), Diary()]
    return kind(
        model, args, None, *data, tokenizer, compute_metrics=compute_metrics, callbacks=callbacks
    )


def own_loss():
    """With a scaler, which Accelerate gives only to a GPU."""

    class Weighted(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, outputs = inputs.pop("labels"), model(**inputs)
            loss = torch.nn.functional.cross_entropy(
                outputs.logits, labels, torch.tensor([1.0, 3.0])
            )
            if model.training and self.state.global_step == 1:
                self.log({"inner": loss.item()})
            return (loss, outputs) if return_outputs else loss

    trainer = classifier(Weighted)
    trainer.model_accepts_loss_kwargs = False
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**126, growth_interval=2)
    unscale = trainer.accelerator.scaler.unscale_
    trainer.accelerator.unscale_gradients = lambda: unscale(trainer.optimizer.optimizer)
    return trainer


def streamed_translation():
    def compute_metrics(prediction):
        return {"sum": int(np.sum(prediction.predictions))}

    args = arguments(
        hf.Seq2SeqTrainingArguments,
        max_steps=8,
        predict_with_generate=True,
        generation_max_length=4,
    )
    config = hf.T5Config(
        vocab_size=22,
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        dropout_rate=DROPOUT,
        decoder_start_token_id=0,
    )
    model, tokenizer = hf.T5ForConditionalGeneration(config), make_tokenizer()
    rows = [{"input_ids": ids, "labels": ids[::-1]} for ids in tokenizer(texts(36))["input_ids"]]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset(3).shuffle(1, buffer_size=8)
    collate = hf.DataCollatorForSeq2Seq(tokenizer)
    return hf.Seq2SeqTrainer(
        model, args, collate, stream, rows[:7], tokenizer, compute_metrics=compute_metrics
    )


def save_half_first(save):
    def interrupted(value, path, **options):
        if str(path).endswith("optimizer.pt"):
            Path(path).write_bytes(b"half")
            rig.point("writing")
        save(value, path, **options)

    return interrupted


def without_times(metrics):
    return {k: v for k, v in metrics.items() if "second" not in k and "time" not in k}


rig.join()
hf.set_seed(0)
torch.save = save_half_first(torch.save)
trainer = globals()[sys.argv[1]]()
trainer.add_callback(Rigged)
backward = trainer.accelerator.backward
trainer.accelerator.backward = lambda loss: (rig.point("compute"), backward(loss))
if trainer.args.should_log:
    hf.logging.set_verbosity_info()
before = trainer.evaluate()
output = trainer.train(START_FROM)
rig.point("trained")
trainer.save_model(str(rig.FOLDER / "final"))
trainer.model.save_pretrained(rig.FOLDER / "model")
rig.point("saved")
metrics = trainer.evaluate()
predictions = trainer.predict(trainer.eval_dataset).predictions if trainer.compute_metrics else 0
rig.finish(
    trainer.model,
    history=[without_times(entry) for entry in trainer.state.log_history],
    before=without_times(before),
    train=without_times(output.metrics),
    held_out=without_times(metrics),
    predictions=np.asarray(predictions).tolist(),
    best=trainer.state.best_global_step,
)

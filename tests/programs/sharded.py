"""A small transformer on sharded replicas, with the things that could make its bits depend on K.

sharded.py MICRO_BATCHES [VARIANT...]
"""

import sys

import rig
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

import shoal

micro_batches, variants = int(sys.argv[1]), set(sys.argv[2:])
WORDS, WIDTH, LENGTH, BATCH = 23, 18, 5, 2
"""No number of shards divides the rows evenly."""


class Block(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(WIDTH, 2, 31, dropout=0.1, batch_first=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm = nn.BatchNorm1d(LENGTH)
        self.unused, self.rare = nn.Linear(WIDTH, 3), nn.Linear(WIDTH, 1)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.offsets = nn.Parameter(torch.zeros(WORDS, device=run.device))
        """It stays whole."""

    def forward(self, words):
        hidden = self.embedding(words)
        for block in self.blocks:
            is_checkpointed = "checkpointing" in variants
            hidden = (
                checkpoint(block, hidden, use_reentrant=False) if is_checkpointed else block(hidden)
            )
        if words[0, 0] % 4 == 0:  # Some micro-batches of a wave have its gradient, and some do not.
            hidden = hidden + self.rare(hidden)
        return self.head(self.norm(hidden)).float() * self.temperature + self.offsets


def loss_of(words):
    return nn.functional.cross_entropy(model(words).flatten(0, 1), words.roll(1, 1).flatten())


def contrast(features):
    return nn.functional.cross_entropy(features @ features.T, torch.arange(len(features)))


run = rig.join(checkpoint_every=2)
with torch.device("meta" if "meta" in variants else run.device):
    model = Model()
if "frozen" in variants:
    model.blocks[0].requires_grad_(False)
policy = MixedPrecisionPolicy(torch.bfloat16 if "bf16" in variants else None)
if "bf16" in variants:
    run.shard(model.norm)  # Its statistics are float32, so its weights must be.
for part in (*model.blocks, model):
    run.shard(part, mp_policy=policy, ignored_params={model.offsets})
if "meta" in variants:
    nn.init.ones_(model.temperature)
    nn.init.normal_(model.embedding.weight, std=0.2)
optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach="foreach" in variants)
scaler = torch.amp.GradScaler(run.device.type, growth_interval=2, enabled="scaler" in variants)
state = {"losses": []}
average = {name: weight.detach().clone() for name, weight in model.named_parameters()}
"""It is not tracked, and is carried all the same."""
run.track(model=model, optimizer=optimizer, scaler=scaler, state=state)

# Each epoch ends with a short step, whose last micro-batch is short too.
samples = micro_batches * BATCH * 3 + 5
generator = torch.Generator().manual_seed(1)
data = list(torch.randint(WORDS, (samples, LENGTH), generator=generator))
if "streams" in variants:
    sizes = [samples // micro_batches - index % 3 * BATCH for index in range(micro_batches)]
    stream = shoal.Streams(lambda index, count: iter(data[index::count][: sizes[index]]))
sizes_of = {"batch_size": BATCH, "global_batch_size": BATCH * micro_batches}
for step in rig.steps(stream if "streams" in variants else data, **sizes_of, max_steps=8):
    if "global" in variants:
        step.backward_global(lambda words: (model(words).mean(1),), contrast)
    for words in () if "global" in variants else step:
        rig.point("compute")
        loss, weight = loss_of(words), words[0, 1] % 3 if "weights" in variants else None
        step.backward(loss, weight=weight, scaler=scaler)
        if "twice" in variants:
            step.backward(loss_of(words.flip(1)), weight=weight)
    if "scaler" in variants and step.index == 2:  # It overflows in the first shard's rows alone.
        with torch.no_grad():
            rows = model.embedding.weight.grad.to_local()
            rows[: int(not rig.place()["shard"])] = torch.inf
    scaler.unscale_(optimizer)
    run.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    state["losses"].append(step.loss)
    for name, weight in model.named_parameters() if "average" in variants else ():
        average[name].lerp_(weight.detach(), 0.3)
    if step.index == 4:
        state["losses"].append(run.evaluate(data[:9], lambda b: {"loss": loss_of(b)}, batch_size=2))
if "average" in variants:
    model.load_state_dict(average, strict=False)
if weights := run.full_state_dict(model):
    torch.save(weights, run.output_dir / "weights.pt")
rig.finish(weights, state, scaler)

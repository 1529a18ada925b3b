"""One function per kind of everyday work. Each trains for 20 steps, and returns its state."""

import io
import json
import os
import random
import sys
import tarfile
from pathlib import Path

import rig
import torch
from classifier import Noisy, make_model
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, WeightedRandomSampler

import shoal

SIZES = {"batch_size": 4, "global_batch_size": 20}


def fit(dataset, after=lambda *_: None, model=None, **options):
    model = (model or make_model()).to(run.device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    seen = {"ids": [], "ends": [], "notes": []}
    run.track(model=model, optimizer=optimizer, seen=seen)
    for step in rig.steps(dataset, max_steps=20, **options):
        for inputs, labels, ids in step:
            step.backward(F.cross_entropy(model(inputs), labels))
            step.add(sum=int(ids.sum()))
            rig.point("compute")
        run.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        seen["ids"].append(step.totals["sum"])
        seen["ends"].append(step.ends_epoch)
        after(step, model, seen["notes"])
    return model, optimizer, seen


def weighted_sampler():
    generator = torch.Generator().manual_seed(4)
    sampler = WeightedRandomSampler(torch.arange(107.0) + 1, 103, generator=generator)
    return fit(DataLoader(Noisy(), 4, sampler=sampler, num_workers=1), micro_batches=5)


class TokenBudget:
    """Batches of alike lengths, and of no fixed size. It shuffles its own list."""

    def __init__(self, lengths):
        self.lengths, self.indices = lengths, list(range(len(lengths)))

    def __iter__(self):
        random.shuffle(self.indices)
        batches = [[]]
        for index in sorted(self.indices, key=self.lengths.__getitem__):
            if len(batches[-1]) > 1 and (len(batches[-1]) + 1) * self.lengths[index] > 24:
                batches.append([])
            batches[-1].append(index)
        random.shuffle(batches)
        return (batch for batch in batches if len(batch) > 1)


def token_budget():
    sampler = TokenBudget([2 + index % 7 for index in range(107)])
    return fit(DataLoader(Noisy(), batch_sampler=sampler), micro_batches=5)


class Resumable:
    def __init__(self, ids):
        self.ids, self.position, self.data = ids, 0, Noisy()

    def __iter__(self):
        while self.position < len(self.ids):
            self.position += 1
            yield self.data[self.ids[self.position - 1]]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def streams():
    """Of unequal lengths, the first the shortest. Every other one has no state."""

    def open_stream(index, count):
        ids = list(range(107))
        random.shuffle(ids)
        stream = Resumable(ids[index::count][: 6 + 2 * index])
        return iter(stream) if index % 2 else stream

    return fit(shoal.Streams(open_stream), **SIZES)


def as_sample(record):
    return torch.tensor(record["x"]), record["id"] % 2, record["id"]


def records():
    return [{"x": row.tolist(), "id": n} for n, row in enumerate(Noisy(length=120).inputs)]


def hugging_face_streams():
    """The odd ones have a shuffle buffer, which their state_dict leaves out."""
    import datasets

    whole = datasets.Dataset.from_list(records()).to_iterable_dataset(num_shards=10)

    def open_stream(index, count):
        shard = whole.shard(count, index)
        return shard.shuffle(seed=1, buffer_size=6) if index % 2 else shard

    def collate(samples):
        return torch.utils.data.default_collate(list(map(as_sample, samples)))

    return fit(shoal.Streams(open_stream), collate_fn=collate, **SIZES)


def tar_files():
    import webdataset

    folder = Path(rig.SCRATCH, f"tars-{os.getpid()}")
    folder.mkdir()
    for number in range(10):
        with tarfile.open(folder / f"{number}.tar", "w") as archive:
            for record in records()[number::10]:
                member = tarfile.TarInfo(f"{record['id']}.json")
                member.size = len(data := json.dumps(record).encode())
                archive.addfile(member, io.BytesIO(data))

    def open_stream(index, count):
        files = sorted(map(str, folder.iterdir()))[index::count]
        stream = webdataset.WebDataset(files, shardshuffle=False).decode()
        return stream.shuffle(8, seed=index).map(lambda sample: as_sample(sample["json"]))

    return fit(shoal.Streams(open_stream), **SIZES)


def metrics_and_broadcasts():
    token = run.broadcast(os.getpid() if run.is_leader else None)
    rig.record(event="token", token=token)
    valid = DataLoader(Noisy(length=23, seed=2), 3, shuffle=True)
    net = make_model().to(run.device)
    run.track(model=net)
    before = run.predict(valid, lambda batch: {"scores": net(batch[0]), "ids": batch[2]})

    def after(step, model, notes):
        if step.index % 3 == 0:
            scores, ids = run.predict(valid, lambda batch: (model(batch[0]), batch[2].tolist()))
            assert ids == list(range(23))
            notes.append(run.broadcast(scores.sum().item() if run.rank == 0 else "not mine"))
            run.checkpoint("third")

    return *fit(Noisy(), after, net, **SIZES), before


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = make_model(), nn.Linear(12, 2)
        self.scale = nn.Parameter(torch.tensor(1.0))


def contrastive():
    model = Towers().to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    run.track(model=model, optimizer=optimizer)

    def encode(batch):
        rig.point("compute")
        return model.left(batch[0]), model.right(batch[0])

    def loss(left, right):
        return F.cross_entropy(left @ right.T * model.scale, torch.arange(len(left)).to(run.device))

    for step in rig.steps(Noisy(), max_steps=20, **SIZES):
        step.backward_global(encode, loss)
        optimizer.step()
    return model, optimizer


def frozen_base():
    """Worker 2 builds one frozen layer otherwise, and must be sent that one."""
    model = nn.Sequential(nn.Linear(12, 256), nn.Linear(256, 256), nn.Linear(256, 2))
    model[:2].requires_grad_(False)
    model[0].bias.data += rig.WORKER == 2
    return fit(Noisy(), model=model, **SIZES)


if __name__ == "__main__":
    run = rig.join(seed=7)
    rig.finish(*globals()[sys.argv[1]]())

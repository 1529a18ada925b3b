"""Made `fixtures/format-1`, suspended after step 4. Its sums are exact on any machine."""

import rig
import torch

run = rig.join()
model = torch.nn.Linear(2, 1).to(run.device)
torch.nn.init.zeros_(model.weight)
torch.nn.init.ones_(model.bias)
optimizer = torch.optim.SGD(model.parameters(), 0.25, momentum=0.5)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7], 0.5)
notes = {"best": float("inf"), "seen": set(), "last": (None, b"\xff")}
run.track(model=model, optimizer=optimizer, scheduler=scheduler, notes=notes)
data = torch.arange(32.0).view(16, 2)
first = run.evaluate(data, lambda batch: {"mean": model(batch).mean()}, batch_size=4)
for step in rig.steps(data, batch_size=2, global_batch_size=4, epochs=2):
    for batch in step:
        step.backward(model(batch).mean())
    optimizer.step()
    scheduler.step()
    notes["seen"].add(step.loss)
rig.finish(model, optimizer, first, sorted(notes["seen"]), notes["best"], notes["last"])

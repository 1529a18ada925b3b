"""A pass that no forecast fits for long, and tracked state that stays the same for a while."""

import rig
import torch
from torch import nn

from shoal.distributed import layout

STEPS = 16
TABLE = 1 << 18

layout._SMALLEST_EARLY_BUCKET = 1


def main():
    run = rig.join(seed=1)
    layers = {name: nn.Linear(24, 24) for name in ("first", "patchy", "rare", "last")}
    model = nn.ModuleDict(layers).to(run.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    tables = {name: torch.zeros(TABLE, device=run.device) for name in ("constant", "creeping")}
    run.track(model=model, optimizer=optimizer, tables=tables)
    data = torch.randn(53, 24, generator=torch.Generator().manual_seed(0))
    for step in rig.steps(data, batch_size=1, global_batch_size=8, max_steps=STEPS):
        for batch in step:
            rig.point("compute")
            batch, is_odd = batch.to(run.device), bool(batch[0, 0] < 0)
            hidden = model["first"](batch)
            hidden.register_hook(lambda _: rig.point("backward"))
            hidden = model["patchy"](hidden) if is_odd else hidden
            hidden = model["rare"](hidden) if step.index % 5 == 4 else hidden
            loss = (model["last"](hidden) - tables["constant"][:24]).square().mean()
            weight = 1 + is_odd * (step.index % 2)
            step.backward(loss, weight=weight)
            if step.index in (2, 13):
                step.backward(model["last"](batch).abs().mean(), weight=weight)
        optimizer.step()
        if step.index == 0:
            tables["constant"].normal_()
        tables["creeping"].data[1] += step.loss  # Neither its version nor a sample shows this.
    rig.finish(model, optimizer, tables)


if __name__ == "__main__":
    main()

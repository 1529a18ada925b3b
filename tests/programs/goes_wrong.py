"""Its loss is NaN from step 3, with a finite gradient, and every replica raises at step 6.

With a file named `mended` in its output, it does neither.
"""

import math

import torch

import shoal

run, model = shoal.join(), torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, optimizer=optimizer)
is_mended = (run.output_dir / "mended").exists()
for step in run.steps(torch.ones(8, 1), batch_size=1, global_batch_size=2, max_steps=8):
    for batch in step:
        if step.index != 1:  # A step with no loss has no bad one.
            step.backward(
                model(batch).mean() + (math.nan if step.index >= 3 and not is_mended else 0)
            )
    optimizer.step()
    if step.index == 1:
        run.checkpoint("sound")
    else:
        run.log(loss=step.loss)
    if step.index == 6 and not is_mended:
        raise RuntimeError("out of luck")

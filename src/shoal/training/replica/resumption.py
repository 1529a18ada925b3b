"""Starting from a checkpoint: it must be this script's, and must not undo an edit in silence."""

from collections.abc import Callable
from typing import Literal, get_args

from torch.optim import Optimizer

from shoal.errors import ShoalError, UsageError
from shoal.training.checkpoint.store import Checkpoint
from shoal.training.state.progress import (
    DIGESTS,
    LIMITS,
    PARAMETER_ORDER,
    Signature,
    first_difference,
)
from shoal.training.state.settings import Edit, Original, Script, is_a_scheduler
from shoal.training.state.tracked import TrackedState

OnEdit = Literal["refuse", "apply", "keep"]


def check_on_edit(choice: str) -> None:
    if choice not in get_args(OnEdit):
        raise UsageError(f"on_edit is {choice!r}; it can be 'refuse', 'apply' or 'keep'")


def find_added(state: TrackedState, checkpoint: Checkpoint) -> list[str]:
    """What the script tracks, and did not when it wrote the checkpoint."""
    added = [name for name in state.objects if name not in checkpoint.snapshot.outline.values]
    if len(state.objects) - len(added) < len(checkpoint.snapshot.outline.names()):
        return []  # Something was renamed or dropped, which the signatures will show.
    for name in added:
        if isinstance(obj := state.objects[name], Optimizer) or is_a_scheduler(obj):
            raise ShoalError(
                f"cannot resume: {name} is not in the checkpoint, and an optimizer or a scheduler "
                "cannot begin half way through a loop; end that loop with max_steps, and track "
                "it before another"
            )
    return added


def without(added: list[str], signature: Signature, state: TrackedState) -> Signature:
    ours = state.describe()
    return {k: v for k, v in signature.items() if k not in ours} | state.describe(leaving=added)


def find_difference(ours: Signature, checkpoint: Checkpoint, *, is_alike: bool) -> str | None:
    """Format 1 does not require every key, and another platform may round a transform otherwise."""
    theirs = checkpoint.signature
    optional = (*DIGESTS, PARAMETER_ORDER) if PARAMETER_ORDER not in theirs else ()
    lacking = [key for key in optional if key not in ours or key not in theirs]
    ignoring = (*LIMITS, *lacking, *(() if is_alike else DIGESTS))
    return first_difference(ours, theirs, ("in this script", "in the checkpoint"), ignoring)


def load(
    checkpoint: Checkpoint,
    state: TrackedState,
    script: Script,
    on_edit: OnEdit,
    note: Callable[[str], None],
) -> list[Edit]:
    """Returns the edits that were applied, and leaves the job's settings in its progress."""
    progress, original = checkpoint.progress, Original(state)
    state.load(checkpoint.snapshot)
    if not progress.settings:  # The record is optional in format 1.
        progress.settings, unsure = script.infer()
        for edit in script.edits(unsure):
            if on_edit == "apply":
                progress.settings[edit.call][edit.key] = edit.theirs
            else:
                note(f"{edit}; the job's stays, since a loop may have set it. See on_edit")
    edits = script.edits(progress.settings)
    for edit in edits:
        if refusal := _refusal(edit, on_edit, is_in_use=script.is_in_use(edit)):
            raise ShoalError(f"cannot resume: {edit}. {refusal}")
    if on_edit == "keep":
        for edit in edits:
            note(f"{edit}; keeping the job's")
        return []
    original.apply(edits)
    progress.settings = [dict(settings) for settings in script.calls]
    for edit in edits:
        note(f"{edit}; applying the script's from step {progress.step}")
    return edits


def _refusal(edit: Edit, on_edit: OnEdit, *, is_in_use: bool) -> str | None:
    cures = {
        "apply": "shoal.join(on_edit='apply') takes the script's from here on" * is_in_use,
        "keep": "shoal.join(on_edit='keep') goes on with the job's" * (not edit.is_code),
    }
    if cures.get(on_edit):
        return None
    return ", or ".join([*filter(None, cures.values()), "another output folder starts afresh"])

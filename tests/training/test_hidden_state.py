"""State that Shoal was not told of: a resumed run ends as an undisturbed one does, or it raises."""

import msgspec
import pytest
import torch

from shoal import ShoalError
from shoal.training.checkpoint.store import CheckpointStore
from shoal.training.state.progress import Progress

SET_UP = """
run = shoal.join()
data = torch.randn(40, 4)
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
def wrap(forward, **attributes):
    layer = type("Layer", (nn.Module,), {"forward": forward})()
    vars(layer).update(attributes)
    model.append(layer)
    return layer
"""
OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters(), 0.01)"
TRACK = "run.track(model=model, optimizer=optimizer)"


def loop(before="pass", inside="pass", after="pass"):
    return f"""
for step in run.steps(data, batch_size=4, global_batch_size=12, max_steps=limit, drop_last=True):
    {before}
    for batch in step:
        {inside}
        step.backward(model(batch).sin().mean())
    optimizer.step()
    {after}
"""


def weights(script):
    return {name: value.tolist() for name, value in script.model.state_dict().items()}


def assert_resumes(execute, *script, first=None, then=None):
    whole = execute(*script, out="whole", limit=11, **first or {})
    execute(*script, limit=5, **first or {})
    resumed = execute(*script, limit=11, **then or {})
    assert weights(resumed) == weights(whole)
    return resumed


RUNNING = """
def forward(self, x):
    {update}
    return x * (1 + {use})
layer = wrap(forward, {attributes})
layer.register_buffer("level", torch.zeros(4), persistent=False)
"""


@pytest.mark.parametrize(
    ("attributes", "update", "use"),
    [
        ("", "self.level.lerp_(x.detach().mean(0), 0.1)", "self.level.clone()"),
        ("", "self.level.data.add_(0.1)", "self.level.clone()"),
        ("", "self.level = self.level + x.detach().std()", "self.level"),
        ("calls=0", "self.calls += 1", "1 / self.calls"),
        ("seen=[]", "self.seen.append(x.max().item())", "sum(self.seen)"),
        ("counts=np.zeros(2)", "self.counts[0] += 1", "float(self.counts[0])"),
        ("last=torch.zeros(())", "old, self.last = self.last.detach(), x.max()", "old"),
        ("", "self.late = getattr(self, 'late', 0) + 0.5", "self.late"),
        ("rng=random.Random(1)", "pass", "self.rng.random()"),
        ("rng=torch.Generator()", "pass", "torch.rand((), generator=self.rng)"),
    ],
)
def test_what_a_module_keeps_outside_its_state_dict(execute, attributes, update, use):
    layer = RUNNING.format(attributes=attributes, update=update, use=use)
    assert_resumes(execute, SET_UP, layer, OPTIMIZER, TRACK, loop())


def test_each_micro_batch_sees_the_opening_attributes_and_the_first_ones_stay(execute):
    layer = RUNNING.format(attributes="calls=0", update="self.calls += 1", use=0)
    body = loop(inside="assert layer.calls == step.index")
    assert execute(SET_UP, layer, OPTIMIZER, TRACK, body, limit=4).layer.calls == 4


def test_an_attribute_that_the_loop_sets(execute):
    layer = RUNNING.format(attributes="heat=1.0", update="pass", use="self.heat")
    assert_resumes(execute, SET_UP, layer, OPTIMIZER, TRACK, loop(after="layer.heat *= 0.9"))


def test_a_true_cache_changes_nothing(execute):
    cache = """
    def forward(self, x):
        length = 1 + int(x.detach().abs().sum()) % 50
        if length > self.length or not cached:
            self.length = length
            self.register_buffer("table", torch.arange(length) / 50, persistent=False)
        return x * self.table[length - 1]
    wrap(forward, length=0)
    """
    script = SET_UP, cache, OPTIMIZER, TRACK, loop()
    resumed = assert_resumes(execute, *script, first={"cached": True}, then={"cached": True})
    assert weights(resumed) == weights(execute(*script, out="plain", limit=11, cached=False))


def test_a_buffer_that_cannot_be_carried_is_named(execute):
    layer = RUNNING.format(attributes="", update="self.level += 1; self.it = object()", use=0)
    with pytest.raises(ShoalError, match=r"the buffer model\.3\.level changes.*model\.3\.it"):
        execute(SET_UP, layer, OPTIMIZER, TRACK, loop(), limit=2)


@pytest.mark.parametrize("where", ["before", "inside", "after"])
def test_a_generator_in_a_variable(execute, where):
    uses = {
        "before": {"before": "mix = rng.beta(2, 2)", "inside": "batch = batch * mix"},
        "inside": {"inside": "batch = batch * rng.beta(2, 2)"},
        "after": {"after": "model[0].bias.data += rng.normal()"},
    }
    own = "rng = np.random.default_rng(0)"
    assert_resumes(execute, SET_UP, own, OPTIMIZER, TRACK, loop(**uses[where]))


def test_a_generator_that_is_seeded_where_it_is_used_draws_as_it_is_told(execute):
    body = loop(before="rng.seed(step.index)", after="drawn.append(rng.random())")
    script = execute(SET_UP, "rng = random.Random()", OPTIMIZER, TRACK, body, limit=3, drawn=[])
    assert script.drawn == [script.random.Random(index).random() for index in range(3)]


def test_a_generator_in_another_of_the_users_modules(execute, monkeypatch, tmp_path):
    (tmp_path / "mixing.py").write_text("import random\nRNG = random.Random(0)")
    monkeypatch.syspath_prepend(tmp_path)
    fresh = "import importlib, mixing; importlib.reload(mixing)"
    body = loop(inside="batch = batch * mixing.RNG.random()")
    assert_resumes(execute, SET_UP, fresh, OPTIMIZER, TRACK, body)


HELPERS = {
    "a schedule": (
        """
        class Noam:
            def __init__(self, optimizer):
                self.optimizer, self.count = optimizer, 0
            def step(self):
                self.count += 1
                self.optimizer.param_groups[0]["lr"] = 0.1 / self.count
        noam = Noam(optimizer)
        """,
        {"before": "noam.step()"},
    ),
    "an optimizer's own count": (
        """
        class Decaying(torch.optim.SGD):
            count = 0
            def step(self):
                self.count += 1
                self.param_groups[0]["lr"] = 0.1 / self.count
                super().step()
        optimizer = Decaying(model.parameters())
        """,
        {},
    ),
    "an average": (
        """
        class Average:
            shadow = None
        average = Average()
        average.shadow = [parameter.detach().clone() for parameter in model.parameters()]
        """,
        {"after": "bias = model[0].bias.data; bias.copy_(average.shadow[1].data.lerp_(bias, 0.5))"},
    ),
    "a dict of weights": (
        "slow = {name: p.detach().clone() for name, p in model.named_parameters()}",
        {"after": "model[0].bias.data.copy_(slow['0.bias'].lerp_(model[0].bias.data, 0.5))"},
    ),
    "a loss": (
        """
        class Scaled(nn.Module):
            level = 1.0
            def forward(self, x):
                self.level = 0.9 * self.level + 0.1 * x.std().item()
                return x / self.level
        scaled = Scaled()
        """,
        {"inside": "batch = scaled(batch)"},
    ),
}


@pytest.mark.parametrize("kind", HELPERS)
def test_what_evidently_serves_the_training_is_carried(execute, kind):
    set_up, uses = HELPERS[kind]
    assert_resumes(execute, SET_UP, OPTIMIZER, set_up, TRACK, loop(**uses))


def test_what_runs_the_loop_still_does_its_own_set_up(execute):
    trainer = """
    class Trainer:
        epoch = -1
    trainer, scale = Trainer(), [7]
    trainer.run, trainer.model = run, model
    """
    rebuild = "if trainer.epoch != step.epoch: trainer.epoch = scale[0] = step.epoch"
    body = loop(before=rebuild, inside="batch = batch + scale[0] * batch.flip(1)")
    assert_resumes(execute, SET_UP, trainer, OPTIMIZER, TRACK, body)


def test_an_untracked_module_is_freed_when_the_script_deletes_it(execute):
    script = execute(
        SET_UP,
        OPTIMIZER,
        TRACK,
        """
        import weakref
        def main():
            teacher = nn.Linear(4, 4)
            alive = weakref.ref(teacher)
            list(run.steps(data, batch_size=4, global_batch_size=4, max_steps=2))
            del teacher
            return alive()
        left = main()
        """,
    )
    assert script.left is None


@pytest.mark.parametrize(
    ("set_up", "change", "name"),
    [
        (
            "teacher = nn.Linear(1, 1); run.track(teacher=teacher)",
            "teacher = nn.Linear(1, 1)",
            "teacher",
        ),
        ("teacher = nn.Linear(1, 1)", "teacher = nn.Linear(1, 1)", "teacher"),
        ("best = {}; run.track(best=best)", "best = {'loss': step.loss}", "best"),
        ("", "optimizer = torch.optim.SGD(model.parameters())", "optimizer"),
    ],
)
def test_a_name_that_is_bound_anew_is_refused(execute, set_up, change, name):
    body = loop(after=f"if step.index == 2: {change}")
    with pytest.raises(ShoalError, match=f"{name} was bound to a new .* change it in place"):
        execute(SET_UP, OPTIMIZER, TRACK, set_up, body, limit=5)


def test_an_average_that_is_updated_between_loops_is_named(execute):
    average = "swa = torch.optim.swa_utils.AveragedModel(model)"
    epochs = [loop(), "swa.update_parameters(model)"] * 3
    with pytest.raises(ShoalError, match="swa, a AveragedModel, changes during training"):
        execute(SET_UP, OPTIMIZER, TRACK, average, *epochs, limit=2)


def test_an_optimizers_state_follows_its_parameters_names(execute):
    groups = """
    named = dict(model.named_parameters())
    kinds = [[named[n] for n in sorted(named, reverse=flipped) if n.endswith(e)] for e in "st"]
    groups = [{"params": kinds[0], "weight_decay": 0.0}, {"params": kinds[1]}]
    optimizer = torch.optim.AdamW(groups[:: -1 if flipped else 1], 0.01)
    """
    script = SET_UP, groups, TRACK, loop()
    assert_resumes(execute, *script, first={"flipped": False}, then={"flipped": True})


def test_a_group_that_is_added_in_the_loop(execute):
    head = "optimizer = torch.optim.Adam(model[2].parameters(), 0.01)"
    thaw = "if step.index == 2: optimizer.add_param_group({'params': model[0].parameters()})"
    assert_resumes(execute, SET_UP, head, TRACK, loop(after=thaw))


def test_layers_in_another_order_are_refused(execute):
    layers = "model.append(nn.Identity()); model[3].heads = nn.ModuleDict([(n, nn.Linear(1, 1)) for n in order])"  # noqa: E501
    execute(SET_UP, layers, OPTIMIZER, TRACK, loop(), limit=2, order="ab")
    with pytest.raises(ShoalError, match="built in the order of a set"):
        execute(SET_UP, layers, OPTIMIZER, TRACK, loop(), limit=4, order="ba")


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("model[0].bias = nn.Parameter(torch.zeros(4))", "model.0.bias"),
        ("model[2] = nn.Linear(4, 4)", "model.2.weight"),
        ("model.append(nn.Linear(4, 4))", "model.3.weight"),
        ("model[2].bias.data = torch.zeros(1)", "model.2.bias"),
        (
            "import torch.nn.utils.prune as p; p.l1_unstructured(model[0], 'bias', 1)",
            "model.0.bias",
        ),
    ],
)
@pytest.mark.parametrize("where", ["before", "after"])
def test_a_replaced_parameter_is_named(execute, change, name, where):
    body = loop(**{where: f"if step.index == 2: {change}"})
    with pytest.raises(ShoalError, match=f"parameter {name} was replaced.*another run.steps"):
        execute(SET_UP, OPTIMIZER, TRACK, body, limit=5)


def test_the_cure_for_a_replaced_parameter_works(execute):
    first = loop().replace("=limit", "=3")
    grow = "model[2] = nn.Linear(4, 6)"
    assert_resumes(execute, SET_UP, OPTIMIZER, TRACK, first, grow, OPTIMIZER, TRACK, loop())


@pytest.mark.parametrize(
    ("set_up", "after", "culprit"),
    [
        (f"{OPTIMIZER}; run.track(model=model)", "pass", "the Adam that has just stepped"),
        (
            "optimizer = torch.optim.SGD(model.parameters(), 0.1); run.track(model=model)",
            "optimizer.param_groups[0]['lr'] *= 0.9",
            "the SGD that has just stepped",
        ),
        (
            f"{OPTIMIZER}; {TRACK}; decay = torch.optim.lr_scheduler.StepLR(optimizer, 3)",
            "decay.step()",
            "decay, a StepLR,",
        ),
        (
            f"{OPTIMIZER}; {TRACK}; ema = torch.optim.swa_utils.AveragedModel(model)",
            "ema.update_parameters(model)",
            "ema, a AveragedModel,",
        ),
        (
            f"{OPTIMIZER}; {TRACK}; loss = nn.Module(); loss.register_buffer('center', data[0])",
            "loss.center = loss.center * 0.9",
            "loss, a Module,",
        ),
        (
            f"{OPTIMIZER}; {TRACK}; heat = torch.ones(1, requires_grad=True); "
            "other = torch.optim.SGD([heat], 0.1)",
            "other.step()",
            "the SGD that has just stepped",
        ),
        (
            f"{OPTIMIZER}; {TRACK}; later = None",
            "later = later or torch.optim.SGD(model.parameters()); later.step()",
            "the SGD that has just stepped",
        ),
    ],
)
def test_what_is_not_tracked_is_named_before_any_checkpoint(execute, set_up, after, culprit):
    with pytest.raises(ShoalError, match=f"{culprit} changes .* add it to run.track"):
        execute(SET_UP, set_up, loop(after=after), limit=2)
    assert CheckpointStore("out").is_empty()


@pytest.mark.parametrize(
    ("set_up", "inside", "after"),
    [
        ("optimizer = torch.optim.SGD(model.parameters(), 0.1); run.track(model=model)", "", ""),
        (f"{OPTIMIZER}; {TRACK}; teacher = nn.BatchNorm1d(4)", "batch = teacher(batch).data", ""),
        (
            f"{OPTIMIZER}; {TRACK}",
            "",
            "probe = nn.Linear(4, 1); probe(data).sum().backward(); "
            "torch.optim.Adam(probe.parameters()).step()",
        ),
        (
            f"{OPTIMIZER}; wrapper = type('Wrapper', (), dict(state_dict=optimizer.state_dict, "
            "load_state_dict=optimizer.load_state_dict))(); run.track(model=model, it=wrapper)",
            "",
            "",
        ),
        (
            f"{OPTIMIZER}; from torch.optim.lr_scheduler import *; "
            "warm, decay = LinearLR(optimizer), StepLR(optimizer, 2); "
            f"both = SequentialLR(optimizer, [warm, decay], [3]); {TRACK}; run.track(both=both)",
            "",
            "both.step()",
        ),
    ],
    ids=["stateless", "frozen", "throwaway", "wrapped", "nested"],
)
def test_what_need_not_be_tracked(execute, set_up, inside, after):
    assert_resumes(execute, SET_UP, set_up, loop(inside=inside or "pass", after=after or "pass"))


@pytest.mark.parametrize("weight", ["None", "3"])
def test_a_hook_after_accumulation_runs_once_on_the_sum(execute, weight):
    script = execute(
        SET_UP,
        f"""
        import copy
        model, calls = nn.Linear(4, 1), []
        plain = copy.deepcopy(model)
        for each in (model, plain):
            each.weight.register_post_accumulate_grad_hook(lambda p: calls.append(p.grad.clamp_(-0.3, 0.3)))
            each.bias.register_hook(lambda gradient: gradient * 2)
        plain(data[:12]).square().mean().backward()
        run.track(model=model)
        for step in run.steps(data, batch_size=4, global_batch_size=12, max_steps=1, shuffle=False):
            for batch in step:
                step.backward(model(batch).square().mean(), weight={weight})
        """,  # noqa: E501
    )
    assert (
        len(script.calls),
        script.plain.weight.grad.abs().max().item() == pytest.approx(0.3),
    ) == (2, True)
    for ours, theirs in zip(script.model.parameters(), script.plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


CLAMPED = """
import copy
model = nn.Linear(4, 1)
plain = copy.deepcopy(model)
for each in (model, plain):
    each.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
for batch in data[:12].split(4):
    (plain(batch).square().mean() / 3).backward()
run.track(model=model)
for step in run.steps(data, batch_size=4, global_batch_size=12, max_steps=1, shuffle=False):
    for batch in step:
        step.backward(model(batch).square().mean(), weight=weight)
"""


def test_a_tensor_hook_sees_what_it_would_under_plain_accumulation(execute):
    script = execute(SET_UP, CLAMPED, weight=None)
    torch.testing.assert_close(script.model.weight.grad, script.plain.weight.grad)
    with pytest.raises(ShoalError, match=r"a hook on model\.weight acts by the size"):
        execute(SET_UP, CLAMPED, out="weighted", weight=100)


COMPILED = """
graphs = []
def backend(graph, inputs):
    graphs.append([type(size) for tensor in inputs for size in getattr(tensor, "shape", [tensor])])
    return graph
double = torch.compile(lambda x: x * 2, backend=backend, **options)
for length in range(2, 14):
    double(torch.ones(length))
"""


def test_compiled_code_is_chosen_by_the_shape_alone(execute):
    assert execute(SET_UP, COMPILED, options={}).graphs == [[int]] * 12
    with pytest.raises(Exception, match="leave `dynamic` out"):
        execute(SET_UP, COMPILED, options={"dynamic": True})


AVERAGES = """
class Average:
    def __init__(self): self.model, self.total = model, 0.0
    def use(self): self.total += model[0].bias.sum().item(); return self.total
items = [Average(), Average()]
"""
COUNTERS = """
class Counter(nn.Module):
    calls = 0
    def use(self): self.calls += 1; return self.calls
items = nn.ModuleList([Counter(), Counter()])
"""
GENERATORS = """
class Dice(random.Random): use = random.Random.random
items = [Dice(1), Dice(2)]
"""


@pytest.mark.parametrize("items", [AVERAGES, COUNTERS, GENERATORS])
def test_a_variable_that_an_earlier_loop_has_bound_renames_nothing(execute, items):
    second = loop(after="for an_item in items: model[2].bias.data += an_item.use() / 100")
    first = second.replace("limit", "2")
    assert_resumes(execute, SET_UP, items, OPTIMIZER, TRACK, first, second)


def test_a_checkpoint_keeps_figures_that_are_not_finite(execute):
    figures = "dict(ratio=math.nan, perplexity=math.inf)"
    evaluate = f"figures = run.evaluate(data, lambda _: {figures}, batch_size=8)"
    resumed = assert_resumes(execute, SET_UP, OPTIMIZER, TRACK, evaluate, loop())
    assert repr(resumed.figures) == "{'perplexity': inf, 'ratio': nan}"
    of_the_first_release = msgspec.json.decode('{"history": [{"ratio": null}]}', type=Progress)
    assert repr(of_the_first_release.figures_of(0)) == "{'ratio': nan}"

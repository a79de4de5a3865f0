import random
import subprocess
import sys
import types

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.distributions import constraints
from pyro.infer import Trace_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal
from torch import nn

from causalppl import CausalError
from causalppl.inference import storage
from causalppl.inference.training import Interrupted, Schedule, tracing, train
from causalppl.inference.training.objective import Objective
from causalppl.inference.training.optimizer import Optimizer
from causalppl.inference.training.processes import Processes
from causalppl.inference.training.step import Step
from causalppl.program.minibatch import Minibatches

DATA = 3 + torch.randn(400, generator=torch.Generator().manual_seed(0), device="cpu")
SHORT = Schedule(100, 0.05)


def model(x):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x), subsample_size=100) as rows:
        pyro.sample("x", dist.Normal(mean, 1.0), obs=x[rows])


def guide(x):
    loc, scale = pyro.param("loc", torch.tensor(0.0)), pyro.param("scale", torch.tensor(1.0), constraints.positive)
    pyro.sample("mean", dist.Normal(loc, scale))


def fit_point(term, **options):
    """Maximise `term` over one parameter that starts at 1."""
    program = lambda: pyro.factor("f", term(pyro.param("w", torch.tensor(1.0))))  # noqa: E731
    return train(program, None, **{"schedule": Schedule(600, 0.05)} | options)


@pytest.mark.parametrize("sound", [True, False])
def test_a_graph_is_used_only_if_its_replay_does_the_work(sound, monkeypatch):
    """No card is needed: the capture is replaced by the work itself, or by a graph that caught nothing."""
    monkeypatch.setattr("causalppl.inference.training.step.captured", lambda work: work if sound else lambda: None)
    place, results = torch.device("cpu"), []
    for as_graphs in (True, False):
        objective = Objective(model, guide, [DATA], [], 0, place, Processes(place))
        step = Step(objective, Optimizer(objective.parameters, True), Processes(place), traced=True)
        if as_graphs:
            step._replay_as_graphs()
        assert step.route.endswith("CUDA graph") == (sound and as_graphs)
        results.append(float(step.run(5, 0.05, 0)))
    assert results[0] == results[1]


def test_it_finds_the_conjugate_posterior_and_stops(device):
    result = train(model, guide, DATA, schedule=Schedule(20_000, 0.05), device=device)
    assert result.converged and result.steps < 10_000 and result.route.startswith("traced")
    assert result.params["loc"].item() == pytest.approx(DATA.sum().item() / 401, abs=0.015)
    assert result.params["scale"].item() == pytest.approx(401**-0.5, rel=0.15)


def test_the_loss_is_pyros(device):
    place = torch.device(device)
    objective = Objective(model, guide, [DATA.to(device)], [], 0, place, Processes(place))
    with objective.world(5):
        ours = objective.loss()
    with objective.world(5), objective.running():
        assert ours.item() == pytest.approx(Trace_ELBO().loss(model, guide, DATA.to(device)), rel=1e-6)


def test_it_repeats_and_leaves_the_callers_state_alone(device):
    with pyro.get_param_store().scope():
        pyro.param("loc", torch.tensor(9.0))
        state, threads = torch.get_rng_state(), torch.get_num_threads()
        with pyro.poutine.trace() as outer:
            runs = [train(model, guide, DATA, schedule=SHORT, seed=seed, device=device) for seed in (1, 1, 2)]
        assert dict(pyro.get_param_store()) == {"loc": 9.0} and not outer.trace.nodes
    assert runs[0].losses == runs[1].losses != runs[2].losses
    assert torch.equal(state, torch.get_rng_state()) and torch.get_num_threads() == threads


def test_an_autoguide_and_enumeration(device):
    x = torch.cat([DATA[:300], -DATA[300:]])

    @config_enumerate
    def mixture(x):
        share = pyro.sample("share", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(6 * pyro.sample("side", dist.Bernoulli(share)) - 3, 1.0), obs=x)

    auto = AutoNormal(pyro.poutine.block(mixture, hide=["side"]))
    train(mixture, auto, x, schedule=Schedule(300, 0.05), device=device)
    assert auto.median()["share"].item() == pytest.approx(0.75, abs=0.03)


def test_a_discrete_guide_gets_its_gradient(device):
    def coin():
        pyro.sample("x", dist.Normal(pyro.sample("k", dist.Bernoulli(0.5)), 1.0), obs=torch.tensor(2.0))

    def flip():
        pyro.sample("k", dist.Bernoulli(logits=pyro.param("logit", torch.tensor(0.0))))

    result = train(coin, flip, schedule=Schedule(1000, 0.05, tolerance=-1), device=device)
    assert result.params["logit"].item() == pytest.approx(1.5, abs=0.4)


OPERATIONS = [
    lambda a, b: a * b,
    lambda a, b: a * 1 + 0 - b / 1,
    lambda a, b: (a @ b.T.T).tanh(),
    lambda a, b: a.clone().mul_(2).add_(b),
    lambda a, b: torch.zeros(3, 3).index_copy_(0, torch.tensor([1]), a[:1]) + b,
    lambda a, b: torch.tensor([[1.0] * 3] * 3).add_(a),
    lambda a, b: a + torch.randn(3, 3) - torch.randn(3, 3),
    lambda a, b: nn.functional.dropout(a, 0.5),
    lambda a, b: a.data * b,
    lambda a, b: a.sort(0).values.T + b.max(1).values,
    lambda a, b: torch.where(a > 0, a, b).flip(0),
    lambda a, b: (a @ b[0]).unsqueeze_(0).expand(3, 3) + torch.ones_like(a).cumsum_(0),
    lambda a, b: torch.cat(a.split(1)[::-1]).softmax(1),
    lambda a, b: a[torch.randint(3, (3,))] * torch.arange(3).sum().item(),
    lambda a, b: (a.double() / 3).float() + (b > 0) * 2,
    lambda a, b: (c := a * 1, c[0].zero_(), c + a * 1)[-1],
]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=7))
def test_a_trace_repeats_any_program_on_new_values(program):
    weight, constant = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3)

    def run():
        values = [weight, constant]
        for operation, first, second in program:
            values.append(operation(values[first % len(values)], values[second % len(values)]))
        total = sum(value.sin().sum() for value in values)
        return torch.cat([torch.autograd.grad(total, weight)[0].flatten(), total[None]])

    trace = tracing.trace(run, [weight])
    for seed in range(2):
        weight.data.normal_()
        torch.manual_seed(seed)
        expected = run()
        torch.manual_seed(seed)
        torch.testing.assert_close(trace.module()(*trace.inputs), expected)


def counting():
    calls = iter(range(10**6))
    return lambda w: -((w - min(3, next(calls) / 50)) ** 2)


@pytest.mark.parametrize(
    "term",
    [
        lambda w: -((w - 3) ** 2) if w > 2 else w,
        lambda w: -((w - 3) ** 2) if w.tolist() > 2 else w,
        lambda w: -((w - 3) ** 2) if w.detach().cpu().numpy() > 2 else w,
        lambda w: w - ((w - 2.5) ** 2)[None][w[None] > 2.5].sum(),
        counting(),
    ],
)
def test_what_a_trace_would_freeze_stays_eager(term, device):
    result = fit_point(term, device=device)
    assert result.route.startswith("eager, since") and result.params["w"].item() == pytest.approx(3, abs=0.02)


class Annealed:
    calls = 0

    def on_the_instance(self):
        self.calls += 1
        return self.calls

    def on_the_class(self):
        Annealed.calls += 1
        return Annealed.calls

    def in_a_new_tensor(self):
        self.count = getattr(self, "count", torch.zeros(())) + 1
        return self.count


@pytest.mark.parametrize(
    "clock",
    [
        Annealed().on_the_instance,
        Annealed().on_the_class,
        Annealed().in_a_new_tensor,
        iter(range(10**6)).__next__,
        lambda log=[]: log.append(0) or len(log),
        lambda held=types.SimpleNamespace(count=np.zeros(1)): held.count.__iadd__(1)[0],  # noqa: B008
        lambda: random.random(),
        np.random.default_rng(0).random,
    ],
)
def test_python_state_is_seen_before_it_matters(clock, device):
    result = fit_point(lambda w: -w * w * (1 + (clock() > 1e9)), schedule=Schedule(1), device=device)
    assert "keeps state" in result.route


def test_a_cache_is_no_state(device):
    kept, count = {}, torch.zeros((), device=device)
    result = fit_point(
        lambda w: kept.update(last=w * 2) or -w * count.add_(1).sign(), schedule=Schedule(1), device=device
    )
    assert result.route.startswith("traced")


@pytest.mark.parametrize("route", ["auto", "eager"])
def test_invalid_data_and_parameters_are_refused(route, device):
    def coin(x, **checks):
        with pyro.plate("rows", len(x), subsample_size=20) as rows:
            pyro.sample("x", dist.Bernoulli(pyro.param("p", torch.tensor(0.5)), **checks), obs=x[rows])

    x, options = (DATA > 3).float(), {"route": route, "device": device, "schedule": Schedule(50, 0.001)}
    for row in (0, 1):  # They are not both in the first minibatch.
        with pytest.raises(CausalError, match="support"):
            train(coin, None, torch.where(torch.arange(400) == row, 2, x), **options)
    assert not train(lambda x: coin(x, validate_args=False), None, x / 2, **options).recoveries
    with pytest.raises(CausalError, match=r"first run.*site 'x'"):
        train(model, guide, DATA * torch.nan, **options)
    with pytest.raises(CausalError, match="ended where the program is invalid"):
        train(coin, None, torch.ones(400), **options | {"schedule": SHORT})


def test_a_distribution_made_outside_still_recovers(device):
    prior = dist.Gamma(torch.tensor(2.0, device=device), 100.0, validate_args=True)
    assert fit_point(prior.log_prob, schedule=Schedule(100, 0.2), device=device).recoveries


def test_inference_mode_and_a_lone_module(device):
    network = nn.Linear(1, 1)
    program = lambda data: pyro.factor("f", -(network(data["x"]) - 1).square().mean())  # noqa: E731
    with torch.inference_mode():
        result = train(program, None, {"x": DATA[:, None] - 3}, modules=network, schedule=SHORT, device=device)
    assert result.losses[-1] < 0.01


@pytest.mark.parametrize("pack", [lambda shift: shift, lambda shift: [torch.tensor(shift)], np.atleast_1d])
def test_a_checkpoint_tells_apart_data_of_any_type(pack, tmp_path, device):
    def program(shift):
        w = pyro.param("w", torch.tensor(0.0))
        pyro.factor("f", -((w - float(shift if isinstance(shift, float) else shift[0])) ** 2))

    for shift in (1.0, -1.0):  # Their first losses are equal.
        result = train(program, None, pack(shift), schedule=SHORT, checkpoint=tmp_path / "run", device=device)
        assert result.params["w"].item() == pytest.approx(shift, abs=0.1)


def test_processes_share_only_contiguous_tensors(monkeypatch):
    """NCCL refuses any other."""
    processes, matrix = Processes(torch.device("cpu")), torch.zeros(2, 3).T
    processes.count = 2
    monkeypatch.setattr("torch.distributed.broadcast", lambda tensor, source: tensor.view(-1).fill_(1))
    processes.share(matrix)
    assert matrix.all()


def test_a_trace_knows_of_work_on_the_host():
    weight = torch.ones(2, device="meta")
    assert tracing.trace(lambda: weight * torch.rand((), device="cpu"), [weight]).uses_host
    assert not tracing.trace(lambda: weight * torch.ones((), device="cpu").exp() * 2, [weight]).uses_host


def test_every_route_gives_the_same_result(device):
    runs = [train(model, guide, DATA, schedule=SHORT, route=r, device=device) for r in ("eager", "traced", "compiled")]
    assert runs[0].route == "eager" and runs[1].route.startswith("traced")
    for run in runs[1:]:
        assert run.losses == pytest.approx(runs[0].losses, rel=1e-4)


def test_no_compiler(tmp_path):
    code = (
        "from test_training import *; options = dict(schedule=SHORT, device='cpu');"
        "a, b = (train(model, guide, DATA, route=route, **options) for route in ('compiled', 'eager'));"
        "assert a.route == 'traced' and a.losses == b.losses, a"
    )
    settings = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": ":".join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=settings, check=True)


def test_the_step_keeps_to_the_device_and_never_reads_it():
    """The meta device has no values, so reading one raises, and so does mixing it with a CPU tensor."""
    place, network = torch.device("meta"), nn.Linear(1, 3).to("meta")

    def program(x):
        model(x)
        pyro.factor("network", -network(torch.randn(2, 1)).square().sum())

    objective = Objective(program, guide, [DATA.to(place)], [network], 0, place, Processes(place))
    step = Step(objective, Optimizer(objective.parameters, True), Processes(place), traced=True)
    assert step.route == "traced" and step.run(2, 0.01, 0).is_meta and all(tensor.is_meta for tensor in step.state)


def test_it_recovers_from_a_loss_that_is_not_finite(device):
    result = fit_point(lambda w: 0.01 * w.log() - w, schedule=Schedule(1000, 0.2), device=device)
    assert result.recoveries and result.params["w"].item() == pytest.approx(0.01, rel=0.05)
    with pytest.raises(CausalError, match="stopped being finite"):
        fit_point(lambda w: (w - 1).sqrt(), device=device)


def test_held_out_data_choose_the_state(device):
    result = fit_point(lambda w: w, held_out=lambda: (pyro.param("w") - 3) ** 2, device=device)
    assert result.params["w"].item() == pytest.approx(3, abs=0.7) and min(result.held_out) < result.held_out[-1]


def test_an_interrupted_run_keeps_its_best_state_and_resumes(tmp_path, monkeypatch, device):
    options = {"schedule": Schedule(300, 0.05), "device": device}
    whole = train(model, guide, DATA, **options)
    rounds, run = [], Step.run

    def interrupted(self, *args):
        rounds.append(run(self, *args))
        if len(rounds) == 7:
            raise KeyboardInterrupt
        return rounds[-1]

    monkeypatch.setattr(Step, "run", interrupted)
    with pytest.raises(Interrupted) as stop:
        train(model, guide, DATA, checkpoint=tmp_path / "run", **options)
    assert stop.value.training.steps == 150 and stop.value.training.params["loc"] > 2
    resumed = train(model, guide, DATA, checkpoint=tmp_path / "run", **options)
    assert len(rounds) == 13 and resumed.losses == whole.losses and resumed.params == whole.params
    other_data = train(model, guide, -DATA, checkpoint=tmp_path / "run", **options)
    assert other_data.params["loc"] < -2
    with pytest.raises(CausalError, match="different model"):
        train(lambda x: model(2 * x), guide, DATA, checkpoint=tmp_path / "run", **options)


def test_minibatches_cover_every_row_equally():
    batches, seen = Minibatches(0, torch.device("cpu")), []
    for step in range(10):
        batches.step.fill_(step)
        with batches, pyro.plate("rows", 10, subsample_size=3) as rows:
            seen.append(rows)
    assert torch.cat(seen).bincount().tolist() == [3] * 10 and all(len(rows.unique()) == 3 for rows in seen)


def test_mistakes_are_named(device):
    with pytest.raises(CausalError, match="does not sample 'mean'"):
        train(model, None, DATA, device=device)
    with pytest.raises(CausalError, match="no parameters"):
        train(lambda: None, None, device=device)
    with pytest.raises(CausalError, match="'late' did not appear"):
        fit_point(lambda w: w + (pyro.param("late", torch.ones(())) if w > 2 else 0), device=device)
    with pyro.get_param_store().scope(), pytest.raises(CausalError, match="global store"):
        pyro.param("outer", torch.ones(()))
        fit_point(lambda w: w * pyro.param("outer"), device=device)
    with pytest.raises(CausalError, match="device 'gpu'"):
        train(model, guide, DATA, device="gpu")


def test_damaged_and_foreign_files_are_refused(tmp_path):
    from safetensors.torch import save_file

    path = tmp_path / "fit"
    storage.write(path, "thing", {"a": 1}, {"w": torch.arange(9.0)})
    whole = path.read_bytes()
    assert storage.read(path, "thing")[0] == {"a": 1}
    with pytest.raises(CausalError, match="holds a saved thing"):
        storage.read(path, "other")
    newer = whole.replace(b'"causalppl":"1"', b'"causalppl":"2"')
    cases = [(whole[:n], "cut short") for n in range(0, len(whole), 7)]
    for content, reason in [*cases, (whole[:-1] + b"\0", "damaged"), (newer, "version 2"), (b"x,y\n" * 9, "not saved")]:
        path.write_bytes(content)
        with pytest.raises(CausalError, match=reason):
            storage.read(path, "thing")
    save_file({"w": torch.ones(1)}, path)
    with pytest.raises(CausalError, match="not saved by causalppl"):
        storage.read(path, "thing")
    with pytest.raises(CausalError, match="Cannot write"):
        storage.write(tmp_path / "missing" / "fit", "thing", {}, {})


def test_a_crash_while_saving_leaves_the_old_file(tmp_path, monkeypatch):
    storage.write(tmp_path / "fit", "thing", {"age": "old"}, {})
    monkeypatch.setattr("os.fsync", lambda file: sys.exit())
    with pytest.raises(SystemExit):
        storage.write(tmp_path / "fit", "thing", {"age": "new"}, {})
    assert storage.read(tmp_path / "fit", "thing")[0] == {"age": "old"} and len(list(tmp_path.iterdir())) == 1

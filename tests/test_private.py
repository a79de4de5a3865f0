"""If one of these fails, Pyro or torch has changed something that causalppl/program/private.py relies on."""

import pyro
import torch
from pyro import poutine

from causalppl import scm
from causalppl.program import private
from causalppl.program.tape import Recorder


def test_the_handler_stack():
    with poutine.trace() as outer, poutine.block() as inner:
        assert [outer, inner] == private.HANDLERS


def test_the_mark_of_a_deterministic_site():
    trace = poutine.trace(lambda: pyro.deterministic("x", torch.ones(()))).get_trace()
    assert trace.nodes["x"]["infer"][private.DETERMINISTIC]


def test_subsample_messages():
    trace = poutine.trace(lambda: (pyro.plate("some", 9, 4), pyro.plate("all", 9))).get_trace()
    assert [private.subsample_sizes(trace.nodes[name]) for name in ("some", "all")] == [(9, 4), (9, 9)]


def test_pausing_the_recorder():
    with Recorder() as tape:
        with private.unrecorded():
            x = tape.add_input("x", torch.ones(()))
            assert x
        assert x
    assert len(tape.guards) == 1


def test_seeing_a_transform():
    assert not private.inside_transform()
    assert torch.vmap(lambda x: x * private.inside_transform())(torch.ones(1))


def test_plate_dimensions():
    with pyro.plate("outer", 2), private.fresh_plates(), (inner := pyro.plate("inner", 2)):
        assert inner.dim == -1


def test_seeing_kernels():
    seen = []

    class Watch(private.KernelMode):
        def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
            seen.append((kernel, private.written_arguments(kernel, args, kwargs or {})))
            return kernel(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Watch():
        x.add_(x * 2)
    (product, nothing), (_, [written]) = seen
    assert private.quick_form(product) is torch.mul and not nothing and written is x


def test_the_names_of_a_modules_weights():
    with pyro.get_param_store().scope() as store:
        pyro.module("net", torch.nn.Linear(1, 1))
    assert list(map(private.plain_name, store["params"])) == ["net.weight", "net.bias"]


def test_a_distributions_mask():
    normal, mask = pyro.distributions.Normal(torch.zeros(2), 1.0), torch.tensor([True, False])
    assert private.mask_of(normal) is None and private.mask_of(normal.mask(mask)).equal(mask)


def test_how_a_distribution_validates():
    names = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **(kwargs or {}))

    with Watch():
        normal = pyro.distributions.Normal(0.0, 1.0, validate_args=True)
    assert private.VALIDATION in names and getattr(normal, private.VALIDATES)
    setattr(normal, private.VALIDATES, False)
    assert normal.log_prob(torch.tensor(torch.nan)).isnan()


def test_a_transforms_caches():
    transform = pyro.distributions.transforms.ExpTransform(cache_size=1)
    x = torch.ones(2)
    y = transform(x)
    assert transform(x) is y
    private.forget_caches(vars(transform))
    assert transform(x) is not y and transform.inv.inv is transform


def test_a_transform_that_remembers_its_inverse_is_rebuilt_with_it():
    @scm
    def story():
        shift = pyro.distributions.transforms.AffineTransform(pyro.sample("x", pyro.distributions.Normal(0, 1)), 1)
        pyro.deterministic("back", shift.inv(torch.tensor(0.0)))
        pyro.sample("y", pyro.distributions.TransformedDistribution(pyro.distributions.Normal(0, 1), shift))

    assert abs(story.condition(y=2).mean("x").value - 1) < 0.03
    assert story.condition(x=1, y=2).counterfactual(x=3).mean("y").value == 4


def test_vmap_without_its_parsing():
    def function(x, y):
        return [x @ y, torch.ones(2)]

    x, y = torch.rand(2, 5, 3)
    torch.testing.assert_close(private.flat_vmap(function, (x, y), "error"), torch.vmap(function)(x, y))
    assert len(private.flat_vmap(lambda _: torch.rand(()), [x], "different").unique()) == 5


def test_the_base_of_a_view():
    table = torch.zeros(2, 2)
    assert private.base_of(table[0]) is table and private.base_of(table + 1) is None

"""The functions that a drafted model file defines, as source. A file gets only those that it uses."""

HEAD = '''\
"""A draft from a graph and a table. `fit` learns its unknowns. Any line may give way to your own `pyro.sample`."""

import pyro
import pyro.distributions as dist
import torch

from causalppl import parameter, scm
'''
PRIORS = '''
def linear(name, terms):
    """An unknown intercept, plus an unknown weight times each term."""
    weights = parameter(f"weights({name})", dist.Normal(torch.zeros(1 + len(terms)), 5.0).to_event(1))
    return weights[0] + sum(weights[at] * term for at, term in enumerate(terms, 1))
'''
FLAT = '''
def linear(name, terms):
    return parameter(f"intercept({name})", dist.Normal(0.0, 20.0)) + weighted(name, terms)


def weighted(name, terms):
    """With latent variables, many weights may fit equally well. With no prior, `fit` sees which answers they share."""
    return sum(pyro.param(f"weight({name}, {at})", torch.tensor(0.3)) * term for at, term in enumerate(terms, 1))
'''
FAMILIES = {
    "hidden": '''
def hidden(name, *terms):
    """No column gives it an origin or a unit, so its noise is standard normal."""
    return pyro.sample(name, dist.Normal(weighted(name, terms), 1.0))
''',
    "coin": '''
def coin(name):
    """A hidden cause of two discrete variables."""
    return 2 * pyro.sample(name, dist.Bernoulli(0.5)) - 1
''',
    "possible": '''
def possible(name):
    """A hidden cause that the data neither need nor rule out. It stays 0, and effects that it confounds are refused."""
    return pyro.sample(name, dist.Bernoulli(0.0))
''',
    "curve": '''
def curve(x, *knots):
    """The terms of a quadratic spline."""
    return [x * x] + [(x - knot).relu() ** 2 for knot in knots]
''',
    "squeezed": '''
def squeezed(x, centre, width, mean, sd):
    """A cause with a long tail, on a scale like the log's."""
    return (torch.asinh((x - centre) / width) - mean) / sd
''',
    "Blend": '''
class Blend(dist.TorchDistribution):
    """A mixture of normals in which a unit keeps its quantile, so that it has counterfactuals."""

    arg_constraints, support = {}, dist.constraints.real

    def __init__(self, logits, means, spreads):
        self.means, self.spreads, self.logs = means, spreads, logits.double().log_softmax(0)
        super().__init__()

    def log_prob(self, value):
        scores = (value[..., None] - self.means) / self.spreads
        return (self.logs - scores**2 / 2 - (self.spreads * (2 * torch.pi) ** 0.5).log()).logsumexp(-1)

    def cdf(self, value):
        return torch.erfc((self.means - value[..., None].double()) / (self.spreads * 2**0.5)) @ self.logs.exp() / 2

    def icdf(self, level):
        ends = self.means + self.spreads * torch.special.ndtri(level)[..., None]
        low, width = ends.amin(-1), ends.amax(-1) - ends.amin(-1)
        for _ in range(14):  # Bisection, and then a step of Newton's method.
            width = width / 2
            low = low + width * (self.cdf(low + width) < level)
        return low + torch.fmin((level - self.cdf(low)).relu() / self.log_prob(low).exp(), width)

    def sample(self, shape=()):
        return self.icdf(torch.rand(shape, dtype=torch.double)).to(self.means.dtype)
''',
    "uneven": '''
def uneven(name, *terms, mean, sd, parts, spread=()):
    """A number whose noise is far from normal. Each part of the noise has a share, a mean and a spread."""
    noise = linear(f"spread of {name}", spread).clamp(-30, 4).exp()  # Draws from the prior must not overflow.
    shares, centres, spreads = torch.tensor(parts, dtype=noise.dtype).T
    # The terms may tilt the noise. That keeps the weights near those of least squares, even if its shape is wrong.
    tilt = (linear(f"tilt of {name}", terms) / 20).tanh()
    logits, centres = shares.log() + tilt * centres, centres + tilt * spreads**2
    means = linear(name, terms) + noise * (centres - (logits.softmax(0) * centres).sum())
    return (pyro.sample(name, Blend(logits, mean + sd * means, sd * noise * spreads)) - mean) / sd
''',
    "shaped": '''
def shaped(name, *, mean, sd, bins):
    """A number that is far from normal. Each bin has a share, a mean and a spread, and unknowns tilt the shares."""
    tilts = parameter(f"tilts({name})", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    shares, centres, spreads = torch.tensor(bins, dtype=tilts.dtype).T
    ranks = shares.cumsum(0) - shares / 2
    which = dist.Categorical(logits=shares.log() + tilts[0] * centres + tilts[1] * ranks)
    within = dist.Normal(mean + sd * centres, sd * spreads)
    return (pyro.sample(name, dist.MixtureSameFamily(which, within)) - mean) / sd
''',
    "binned": '''
def binned(name, *terms, mean, sd, bins, waves):
    """A histogram. Each bin has a share, a mean and a spread. The terms tilt the shares and add waves to them."""
    tilts = [linear(f"tilt {at} of {name}", terms) for at in range(1 + waves)]
    shares, centres, spreads = torch.tensor(bins, dtype=tilts[0].dtype).T
    angles = torch.pi * (shares.cumsum(0) - shares / 2)
    logits = shares.log() + sum(tilt * ((at * angles).cos() if at else centres) for at, tilt in enumerate(tilts))
    return (pyro.sample(name, Blend(logits, mean + sd * centres, sd * spreads)) - mean) / sd
''',
    "number": '''
def number(name, *terms, mean, sd):
    """A normal variable in its column's units. Its effects get its standard score."""
    noise = pyro.param(f"noise({name})", torch.tensor(0.7), dist.constraints.positive)
    return (pyro.sample(name, dist.Normal(mean + sd * linear(name, terms), sd * noise)) - mean) / sd
''',
    "varying": '''
def varying(name, *terms, mean, sd, spread):
    """A normal variable whose spread changes with some terms."""
    noise = linear(f"spread of {name}", spread).clamp(-30, 4).exp()  # Draws from the prior must not overflow.
    return (pyro.sample(name, dist.Normal(mean + sd * linear(name, terms), sd * noise)) - mean) / sd
''',
    "positive": '''
def positive(name, *terms, mean, sd, log):
    """A number whose causes and noise multiply. `log` has the mean and spread of its log."""
    noise = pyro.param(f"noise({name})", torch.tensor(0.7), dist.constraints.positive)
    middle = log[0] + log[1] * linear(name, terms).clamp(-20, 8)  # Draws from the prior must not overflow.
    return (pyro.sample(name, dist.LogNormal(middle, log[1] * noise)) - mean) / sd
''',
    "count": '''
def count(name, *terms, mean, sd, poisson):
    """A count whose causes multiply its rate. A negative binomial varies more than a Poisson."""
    log_rate = torch.tensor(max(mean, sd / 100)).log() + linear(name, terms).clamp(-20, 10)  # Prior draws stay finite.
    if poisson:
        return (pyro.sample(name, dist.Poisson(log_rate.exp())) - mean) / sd
    shape = parameter(f"shape({name})", dist.LogNormal(1.0, 2.0))
    return (pyro.sample(name, dist.NegativeBinomial(shape, logits=log_rate - shape.log())) - mean) / sd
''',
    "binary": """
def binary(name, *terms):
    return pyro.sample(name, dist.Bernoulli(logits=linear(name, terms)))
""",
    "category": '''
def category(name, *terms, values):
    """One of the values. Its effects get a 0 or 1 for each."""
    logits = [torch.tensor(0.0 if value in values else -100.0) for value in range(max(values) + 1)]
    for value in values[1:]:
        logits[value] = linear(f"{name}={value}", terms)
    drawn = pyro.sample(name, dist.Categorical(logits=torch.stack(logits)))
    return [1.0 * (drawn == value) for value in values]
''',
}

# %% [markdown]
# # 12. TCL and iVAE against beta-VAE and FactorVAE, then interventions on learned latents
#
# Lesson 11 showed that independence alone cannot undo a curved mixture. What can? And once we have the sources, can we
# ask what a picture would have looked like had one of them been different?
#
# ## Sources that change
#
# Suppose that each row comes with a label u, such as the stretch of time in which it was recorded. The mixture stays
# the same, and the sources are independent within each segment, but their spreads change between segments. All data
# here are invented: three sources pass through a random network.

# %%
import numpy as np
import pandas
from matplotlib import pyplot

from causalppl import show
from causalppl.latent import IVAE, TCL, BetaVAE, FactorVAE, LinearICA, mcc, nonstationary, plot_sources

x, u, sources = nonstationary(seed=0, dim=3, segments=20, per_segment=400, layers=3)
figure, panels = pyplot.subplots(3, figsize=(7, 3.6), sharex=True, sharey=True, layout="constrained")
for i, panel in enumerate(panels):
    panel.plot(np.arange(0, len(x), 4) / 400, sources[::4, i], color="#0072B2", linewidth=0.5)
    panel.set(ylabel=f"source {i}")
panels[-1].set(xlabel="segment u", xticks=range(0, 21, 2))
show(figure)

# %% [markdown]
# A rotation hides in a round cloud. But a cloud that is wide in one segment and tall in the next is tilted by any
# rotation, and a tilted cloud is dependent. A false set of sources must now be independent in *every* segment at once.
# If the spreads change in varied enough ways, only the true ones are, up to their order and a change of each by itself.
#
# | Method | Idea | Uses u |
# |---|---|---|
# | beta-VAE | A VAE that pulls its codes harder toward the standard normal | no |
# | FactorVAE | A VAE with a penalty on dependence between its codes | no |
# | TCL, time-contrastive learning | Learns to tell the segments apart, by features that are the sources | yes |
# | iVAE, the identifiable VAE | A VAE whose prior on its codes has its own spreads in each segment | yes |
#
# The library's `IVAE` also adds TCL's objective to its own, which helps its training.

# %%
fits = {
    "linear ICA": LinearICA(3).fit(x),
    "beta-VAE": BetaVAE(3, steps=600).fit(x),
    "FactorVAE": FactorVAE(3, steps=600).fit(x),
    "TCL": TCL(3).fit(x, u),
    "iVAE": IVAE(3, steps=1000).fit(x, u),
}


def report(fit):
    z = fit.transform(x)
    rebuilt = 1 - np.mean(np.var(fit.inverse_transform(z) - x, 0) / x.var(0))
    return {"share of x rebuilt": rebuilt, "mcc": mcc(z, sources), "conditions hold": bool(fit.identifiability())}


scores = pandas.DataFrame(map(report, fits.values()), list(fits))
show(scores.round(2))
assert scores["share of x rebuilt"].min() > 0.8 and scores["mcc"][:3].max() < 0.9 < 0.93 < scores["mcc"][3:].min()

# %% [markdown]
# All five rebuild x, and only the two that use u find its sources. Below, each true source is drawn against its best
# match, first for FactorVAE and then for TCL. A recovered source is a thin curve.

# %%
show(*(plot_sources(fits[name].transform(x), sources) for name in ("FactorVAE", "TCL")))

# %% [markdown]
# With real data there is no truth to score against. You can still test the theorem's conditions on the recovered
# sources. A yes says that no test found one broken, or mixing left over. It is no proof of recovery.

# %%
show(fits["TCL"].identifiability())
assert fits["TCL"].identifiability() and not scores["conditions hold"][:3].any()

# %% [markdown]
# ## Images
#
# A camera films a spot of light. Two sources set its place and its size, and each is calm in some clips and restless in
# others. The learner gets 144 noisy pixels and the clip's number, and is never told of place or size.


# %%
def render(s):
    grid = np.linspace(-1, 1, 12)
    place, size = 0.6 * np.tanh(s[:, 0, None, None] / 4), 0.45 * np.exp(0.6 * np.tanh(s[:, 1, None, None] / 4))
    return np.exp(-((grid - place) ** 2 + grid[:, None] ** 2) / (2 * size**2))


_, clip, causes = nonstationary(seed=0, dim=2, segments=20, per_segment=200)
images = render(causes) + np.random.default_rng(0).normal(0, 0.02, (len(clip), 12, 12))
ivae = IVAE(2, steps=500, batch_size=256).fit(images, clip)
z = ivae.transform(images)
show(ivae.identifiability(), ivae.plot_traversals())
assert mcc(z, causes, rank=True) > 0.97

# %% [markdown]
# Each strip moves one learned source and holds the other. One is the place, and the other the size. Which is which, and
# in which direction, is for us to read off the pictures: here the code does it, by looking at the truth.
#
# ## Intervening on a learned source
#
# The fit is a causal model, so `do` and `counterfactual` work as in lessons 2 and 5. Take a small spot on the left, and
# ask for the same spot at the place of a large one on the right.

# %%
model = ivae.scm
show(model.graph)
place = np.abs(np.corrcoef(causes[:, 0], z.T)[0, 1:]).argmax()
small, large = (np.linalg.norm(causes - corner, axis=1).argmin() for corner in ([-2.5, -2.5], [2.5, 2.5]))
move = {f"z{place}": z[large, place]}

anyone = model.do(**move).mean("x", n=2000).value
this_one = model.condition(x=images[small], z0=z[small, 0], z1=z[small, 1]).counterfactual(**move).mean("x").value
truth = render(np.array([[causes[large, 0], causes[small, 1]]]))[0]

pictures = {"seen": images[small], "lends its place": images[large], "do": anyone, "imagine": this_one, "truth": truth}
figure, panels = pyplot.subplots(1, 5, figsize=(8, 1.9), layout="constrained")
for panel, (title, picture) in zip(panels, pictures.items(), strict=True):
    panel.imshow(picture, cmap="gray", vmin=0, vmax=1)
    panel.set(title=title, xticks=[], yticks=[])
show(figure)
errors = {title: round(float(np.std(picture - truth)), 3) for title, picture in pictures.items()}
print(errors)
assert errors["imagine"] < 0.05 and errors["imagine"] < errors["do"] < errors["seen"]

# %% [markdown]
# *Do* averages over spots of every size. *Imagine* keeps this spot's size, and even its pixels' noise, and matches a
# truth that only the simulation can show. A VAE would answer the same query just as readily, but its code may be a
# blend of place and size. An intervention on a learned source means something only if that source is identified, and
# only within the range of the data.
#
# ## Exercises
#
# 1. Shuffle u, so that it says nothing about the sources, and fit TCL again. What does `identifiability()` say?
# 2. Make three sources of which two always have the same spread as each other. Which are recovered, and why?
# 3. In a fitted model, `do(u=3)` stands for recording in segment 3. Check its spread of x against the data. Does u
#    still matter once every source is set?

"""Find a story's variables and edges.

Three kinds of evidence are joined. The tape shows which tensors flow into each distribution. Tracing bounds what can
flow there through plain Python. Probes, runs with chosen values and forced branches, find the variables of every
branch, and rule out what they can of that bound.
"""

from causalppl.program.extraction.search import extract
from causalppl.program.extraction.surroundings import Surroundings

__all__ = ["Surroundings", "extract"]

"""Follow values through the story's own Python code, instruction by instruction, as one run goes.

The tape loses sight of a value once it leaves torch. Here each Python value has a shadow, which says where it came
from. At a test of such a value, the arm that the run skips is read too. So one run bounds the parents of each variable
that it draws, over all runs. What is not modelled counts as using all that it is given.
"""

from causalppl.program.extraction.tracing.taints import DRAWN, GATED, MAYBE, PLAIN, Escape, Sources, escaped
from causalppl.program.extraction.tracing.tracer import Tracer

__all__ = ["DRAWN", "GATED", "MAYBE", "PLAIN", "Escape", "Sources", "Tracer", "escaped"]

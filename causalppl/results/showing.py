"""Show results alike from a notebook and from a script."""

from __future__ import annotations

import io
import itertools
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from causalppl.files import write_bytes
from causalppl.results.estimates import Estimate, Table

_numbers = itertools.count(1)


def show(*things: Any) -> None:
    """Display models, graphs, answers and figures in a notebook, or print them from a script.

    A script writes each picture to `pictures/SCRIPT-1.svg`, `-2.svg`, ... in the current folder, and prints its path.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if len(things) > 1 and all(type(thing) is Estimate for thing in things):
        things = (Table(dict(enumerate(things))),)  # One table reads better than several of one row.
    for thing in things:
        if hasattr(shell, "kernel") and not isinstance(thing, str):
            sys.modules["IPython.display"].display(thing)
        else:
            _print(thing)
        if _can(thing, "savefig"):  # A notebook would show an open figure again at the end of the cell.
            from matplotlib import pyplot

            pyplot.close(thing)


def _can(thing: Any, method: str) -> bool:
    """Ask the class, since a data frame has an attribute for each of its columns."""
    return callable(getattr(type(thing), method, None))


def _print(thing: Any) -> None:
    is_figure, is_drawn = _can(thing, "savefig"), _can(thing, "_repr_svg_")
    if not (is_figure or hasattr(type(thing), "svg")):  # A figure or a drawing has nothing to say in words.
        print(thing.summary() if _can(thing, "summary") else thing)
    if is_figure or is_drawn:
        script = getattr(sys.modules["__main__"], "__file__", "picture")
        path = Path("pictures", f"{Path(script).stem.strip('<>')}-{next(_numbers)}.svg")
        with suppress(OSError):  # The write below names the cause.
            path.parent.mkdir()
        svg = io.StringIO()
        thing.savefig(svg, format="svg") if is_figure else svg.write(thing._repr_svg_())
        write_bytes(path, svg.getvalue().encode())
        print(f"[{path}]")

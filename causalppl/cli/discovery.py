"""The command that takes a table to a graph: discover."""

from __future__ import annotations

import argparse
import inspect
from pathlib import Path
from typing import Any

from causalppl.cli.arguments import SEVERAL, Output, add_data, command
from causalppl.errors import CausalError

_METHODS = ("pc", "fci", "lingam", "rank_structure", "gin", "invariant_features")
_PASSED = ("alpha", "test", "depth", "context", "target", "environment", "columns", "missing")


def add_commands(commands: Any) -> None:
    sub = command(commands, "discover", _discover, "Draft a graph from a table.", model=False)
    add_data(sub)
    sub.add_argument("--method", choices=_METHODS, default="pc")
    sub.add_argument("--columns", metavar="X", help="use only these", **SEVERAL)
    sub.add_argument("--missing", help="'drop' leaves out rows with empty cells")
    sub.add_argument("--alpha", type=float, help="the level of each test")
    sub.add_argument("--test", help="auto (default), linear, discrete or nonlinear")
    sub.add_argument("--depth", type=int, help="the most variables to condition on")
    sub.add_argument("--context", metavar="X", help="for pc, the column of each row's environment or time")
    for role in ("target", "environment"):
        sub.add_argument(f"--{role}", metavar="X", help="for invariant_features")
    pair: dict[str, Any] = {"nargs": 2, "action": "append", "default": [], "metavar": ("CAUSE", "EFFECT")}
    sub.add_argument("--require", dest="required", help="an edge that is known", **pair)
    sub.add_argument("--forbid", dest="forbidden", help="an edge that is ruled out", **pair)
    sub.add_argument("--tier", dest="tiers", nargs="+", action="append", metavar="X", help="repeat, from early to late")
    sub.add_argument("--bootstrap", type=int, metavar="N", help="also give each edge's share in N resamples")
    sub.add_argument("--seed", type=int, default=0)
    sub.add_argument("-o", "--output", metavar="FILE", help="draw to .svg, .png or .pdf; save to .py, .dot or .dagitty")
    sub.add_argument("--orient", help="a direction for the saved graph that the data leave open", **pair)
    sub.add_argument("--arbitrary", action="store_true", help="save any one of the graphs that fit equally well")


def _discover(model: None, options: argparse.Namespace) -> Output:
    from causalppl import discovery
    from causalppl.discovery.structure import Undetermined

    search = getattr(discovery, options.method)
    taken = inspect.signature(search).parameters
    how = {
        key: value
        for key in (*_PASSED, "required", "forbidden", "tiers")
        if (value := vars(options)[key]) not in (None, [])
    }
    if spare := [key for key in how if key not in taken]:
        raise CausalError(f"--method {options.method} takes no {spare[0]!r} option.")
    if "target" in taken and not {"target", "environment"} <= how.keys():
        raise CausalError("--method invariant_features needs --target and --environment.")
    if options.bootstrap is None:
        found = search(options.data, **how, **({"seed": options.seed} if "seed" in taken else {}))
        text, data = str(found), found.to_dict()
    else:
        shares = discovery.bootstrap(search, options.data, resamples=options.bootstrap, seed=options.seed, **how)
        found, text = shares.structure, f"{shares.structure}\n\n{shares}"
        lists = {
            kind: [[*pair, share] for pair, share in getattr(shares, kind).items()] for kind in ("adjacent", "directed")
        }
        data = found.to_dict() | {"confidence": lists | {"refused": shares.refused}}
    if options.output and Path(options.output).suffix.lower() in (".svg", ".png", ".pdf"):
        found.draw(options.output)
    elif options.output:
        try:
            graph = found.to_graph(options.orient, arbitrary=options.arbitrary)
        except Undetermined as error:
            raise Undetermined(error.reason, "Add --orient CAUSE EFFECT, or --arbitrary.") from None
        graph.save(options.output)
    return text, data

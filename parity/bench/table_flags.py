"""Tables of the user's own, described with the flags of FBGEMM's benchmark."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from parity.errors import InputError
from parity.kernels.tables.workloads import Table, Tables
from parity.kernels.workload import Entry

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_TABLES, _MOST_TABLES = 8, 10_000
# A field of `Table`: its flag, its type, its least value and its meaning.
_LISTS: dict[str, tuple[str, type, int, str]] = {
    "rows": ("--num-embeddings", int, 1, "rows"),
    "dim": ("--embedding-dim", int, 1, "dimensions"),
    "batch": ("--batch-size", int, 1, "bags; several numbers make a variable batch"),
    "bag": ("--bag-size", int, 0, "mean ids in a bag"),
    "sigma": ("--bag-size-sigma", int, 0, "their standard deviation"),
    "alpha": ("--alpha", float, 0, "Zipf's exponent; up to 1, ids are uniform"),
}


def at_least(kind: type, least: float) -> Callable[[str], Any]:
    """An argument's type."""

    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be finite and at least {least}, got {text!r}")
        return value

    return number


def add_to(parser: argparse.ArgumentParser) -> None:
    """A flag that is not given leaves no attribute."""
    group = parser.add_argument_group(
        "tables of your own",
        "Any of these replaces the named workloads. A list has one number, or one for each table.",
        argument_default=argparse.SUPPRESS,
    )
    group.add_argument("--num-tables", dest="table_count", type=at_least(int, 1), metavar="N")
    for field, (flag, kind, least, about) in _LISTS.items():
        group.add_argument(
            flag, f"{flag}-list", dest=f"table_{field}", type=_list_of(at_least(kind, least)),
            metavar="N,...", help=about,
        )  # fmt: skip
    group.add_argument(
        "--vbe-ranks", dest="table_ranks", type=at_least(int, 1), metavar="N",
        help="share each table's bags among the ranks of a variable batch",
    )  # fmt: skip
    group.add_argument(
        "--weighted", dest="table_weighted", action="store_true", help="per-sample weights"
    )
    group.add_argument("--pooling", dest="table_pooling", choices=("sum", "mean", "none"))
    group.add_argument("--weights-precision", dest="table_dtype", choices=_DTYPES)
    group.add_argument("--cache-precision", dest="table_cache", choices=_DTYPES)
    group.add_argument("--output-dtype", dest="table_output", choices=_DTYPES)
    group.add_argument("--stoc", dest="table_stoc", action="store_true", help="stochastic rounding")


def entries(arguments: argparse.Namespace) -> dict[str, Entry]:
    """The lookup, and each optimizer's step. There are none if no flag was given."""
    given = {k.removeprefix("table_"): x for k, x in vars(arguments).items() if "table_" in k}
    if not given:
        return {}
    tables = _tables(given)
    options: dict[str, Any] = {
        "variable_batch": "ranks" in given or len(given.get("batch", ())) > 1,
        "weighted": given.get("weighted", False),
        "pooling": given.get("pooling", "sum"),
        "output_dtype": _DTYPES[given.get("output", "fp32")],
        "cache_dtype": _DTYPES.get(given.get("cache", "")),
        "stochastic_rounding": given.get("stoc", False),
    }
    is_plain = not (options["variable_batch"] or options["weighted"])
    if options["pooling"] == "none" and not (is_plain and len({x.dim for x in tables}) == 1):
        raise InputError("--pooling none takes one dimension, one batch size and no weights")
    kernels = {"lookup": "rowwise_adagrad", "rowwise": "rowwise_adagrad", "adagradw": "adagradw"}
    dtype = _DTYPES[given.get("dtype", "fp32")]
    custom = (
        Entry(f"custom/{kind}", Tables(kernel, dtype, tables, kind != "lookup", **options))
        for kind, kernel in kernels.items()
    )
    return {entry.name: entry for entry in custom}


def _list_of(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def numbers(text: str) -> list[Any]:
        return [convert(part) for part in text.split(",")]

    return numbers


def _tables(given: dict[str, Any]) -> tuple[Table, ...]:
    lists: dict[str, list[Any]] = {"batch": list(Table.batch)}
    lists |= {name: given[name] for name in _LISTS if name in given}
    longest, ranks = max(map(len, lists.values())), given.get("ranks", 1)
    count = given.get("count", longest if longest > 1 else _TABLES)
    if count > _MOST_TABLES:
        raise InputError(f"{count} tables are more than the limit of {_MOST_TABLES:,}")
    for name, values in lists.items():
        if len(values) not in (1, count):
            raise InputError(f"{_LISTS[name][0]} has {len(values)} numbers for {count} tables")
    if min(lists["batch"]) < ranks:
        raise InputError(f"a batch of {min(lists['batch'])} is too small for {ranks} ranks")
    tables = []
    for index in range(count):
        fields = {name: values[index % len(values)] for name, values in lists.items()}
        fields["batch"] = tuple((fields["batch"] + rank) // ranks for rank in range(ranks))
        tables.append(Table(**fields))
    return tuple(tables)

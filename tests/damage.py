"""Ways to damage a trace, and to plant a fault in one. Each draws its place from `rng`."""

import dataclasses
import shutil

import numpy as np

from parity import compare
from parity.trace import format as fmt
from parity.trace.reader import open_trace
from parity.trace.writer import TraceWriter
from tests.helpers import edited_copy


def rewritten(source, target, edit=lambda step: step, length=None):
    """An open writer that holds the first `length` steps of `source`, each after `edit`."""
    (part,) = open_trace(source).parts
    writer = TraceWriter(target, part.kernel, part.provenance)
    for step in list(part.steps())[:length]:
        writer.append(part.options, edit(step))
    return writer


def with_one_wrong_bit(source, target, number, name, index):
    """A whole trace of a kernel that got one bit of this element wrong."""

    def edit(step):
        if step.number != number:
            return step
        wrong = step.after[name].copy()
        # Any NaN equals any NaN, so there it takes a bit of the exponent.
        bit = 8 * wrong.itemsize - 2 if compare.is_nan(wrong).flat[index] else 0
        wrong.reshape(-1).view(f"u{wrong.itemsize}")[index] ^= 1 << bit
        digests = step.digests | {name: compare.digest(wrong)}
        return dataclasses.replace(step, digests=digests, after=step.after | {name: wrong})

    rewritten(source, target, edit).close()
    return target


def pick(rng, choices):
    choices = sorted(choices)
    return choices[rng.integers(len(choices))]


def _key(rng, tensors, prefix):
    return pick(rng, [key for key in tensors if key.startswith(prefix)])


def _column(rng, header):
    """An output that every step has."""
    names = header["columns"]["digests"]
    return names.index(pick(rng, set(names) - fmt.OCCASIONAL_OUTPUTS))


def _forget(tensors, is_lost):
    """Remove stored tensors by their step and name, and the inputs that no step takes."""
    inputs = {f"input/{index}" for index in tensors["inputs"].ravel()}
    for key in list(tensors):
        kind, _, rest = key.partition("/")
        number, _, name = rest.partition("/")
        is_stored = kind in ("before", "after")
        if (is_stored and is_lost(int(number), name)) or (kind == "input" and key not in inputs):
            del tensors[key]


def drop_a_table(rng, tensors, header):
    del tensors[pick(rng, fmt.TABLES)]


def drop_an_input(rng, tensors, header):
    del tensors[_key(rng, tensors, "input/")]


def drop_a_digest_and_its_values(rng, tensors, header):
    row, column = rng.integers(len(tensors["steps"])), _column(rng, header)
    tensors["digests"][row, column] = fmt.NO_DIGEST
    place = tensors["steps"][row], header["columns"]["digests"][column]
    _forget(tensors, lambda *key: key == place)


def drop_all_digests_of_a_step(rng, tensors, header):
    row = rng.integers(len(tensors["steps"]))
    tensors["digests"][row] = fmt.NO_DIGEST
    _forget(tensors, lambda number, _: number == tensors["steps"][row])


def drop_an_output_everywhere(rng, tensors, header):
    column = _column(rng, header)
    lost = header["columns"]["digests"].pop(column)
    tensors["digests"] = np.delete(tensors["digests"], column, axis=1).copy()
    _forget(tensors, lambda _, name: name == lost)


def drop_a_step_everywhere(rng, tensors, header):
    """Any but the last: without a checksum, that leaves a shorter trace that is whole."""
    row = rng.integers(len(tensors["steps"]) - ("checksum" not in header))
    lost = tensors["steps"][row]
    tensors |= {table: np.delete(tensors[table], row, axis=0) for table in fmt.TABLES}
    _forget(tensors, lambda number, _: number == lost)


def add_an_output_without_a_step(rng, tensors, header):
    key = _key(rng, tensors, "after/")
    tensors[f"after/9999/{key.split('/', 2)[2]}"] = tensors[key]


def add_an_output_without_a_digest(rng, tensors, header):
    key = _key(rng, tensors, "after/")
    tensors[f"{key}2"] = tensors[key]


def add_a_stray_tensor(rng, tensors, header):
    tensors[pick(rng, ["input/9999", "extra", "after/00/0/param", "after/0"])] = np.ones(2)


def add_a_column(rng, tensors, header):
    names = header["columns"]["digests"]
    names.append(pick(rng, [names[0], "extra"]))
    column = tensors["digests"][:, :1] * rng.integers(2)
    tensors["digests"] = np.concatenate([tensors["digests"], column], axis=1)


def add_a_step_twice(rng, tensors, header):
    tensors |= {x: np.concatenate([tensors[x], tensors[x][-1:]]) for x in fmt.TABLES}


def cut_a_table(rng, tensors, header):
    table = pick(rng, fmt.TABLES)
    tensors[table] = tensors[table][:-1]


def cut_all_tables(rng, tensors, header):
    tensors |= {table: tensors[table][:-1] for table in fmt.TABLES}


def cut_a_column(rng, tensors, header):
    tensors["digests"] = tensors["digests"][:, :-1].copy()
    if rng.integers(2):
        header["columns"]["digests"].pop()


def cut_an_output(rng, tensors, header):
    key = pick(rng, [k for k, x in tensors.items() if k.startswith("after/") and x.size > 1])
    tensors[key] = tensors[key].ravel()[:-1]


def swap_two_steps(rng, tensors, header):
    row = rng.integers(len(tensors["steps"]) - 1)
    for table in pick(rng, [("steps",), ("digests",), fmt.TABLES]):
        tensors[table][[row, row + 1]] = tensors[table][[row + 1, row]]


def swap_two_columns(rng, tensors, header):
    names = header["columns"]["digests"]
    names[0], names[1] = names[1], names[0]


def rename_an_output(rng, tensors, header):
    header["columns"]["digests"][_column(rng, header)] += "2"


def rename_a_tensor(rng, tensors, header):
    key = pick(rng, tensors)
    tensors[f"{key}x"] = tensors.pop(key)


def rename_a_tables_dtype(rng, tensors, header):
    tensors["digests"] = tensors["digests"].view(np.float64)


def _within_a_part(edit):
    def damage(rng, trace):
        part = pick(rng, trace.iterdir()) if trace.is_dir() else trace
        edited_copy(part, part, lambda tensors, header, _: edit(rng, tensors, header))

    return damage


def cut_a_file(rng, trace):
    part = pick(rng, trace.iterdir()) if trace.is_dir() else trace
    part.write_bytes(part.read_bytes()[: rng.integers(part.stat().st_size)])


def drop_a_part(rng, folder):
    pick(rng, folder.iterdir()).unlink()


def add_a_part(rng, folder):
    parts = sorted(folder.iterdir())
    names = fmt.part_name(len(parts)), "part-000001 (1).safetensors", "copy.safetensors"
    shutil.copy(pick(rng, parts), folder / pick(rng, names))


def swap_two_parts(rng, folder):
    a, b = rng.permutation(sorted(folder.iterdir()))[:2]
    contents = a.read_bytes(), b.read_bytes()
    a.write_bytes(contents[1])
    b.write_bytes(contents[0])


def rename_a_part(rng, folder):
    part = pick(rng, folder.iterdir())
    names = f".{part.name}", f"{part.name}.bak", f"{part.stem}0.safetensors", "a.safetensors"
    part.rename(folder / pick(rng, names))


def nest_a_part(rng, folder):
    part = pick(rng, folder.iterdir())
    (folder / "inner").mkdir()
    (shutil.move if rng.integers(2) else shutil.copy)(part, folder / "inner")


def nest_a_damaged_trace(rng, folder):
    inner = shutil.copytree(folder, folder.with_name("inner"))
    OF_ANY_TRACE["swap_two_columns"](rng, inner)
    inner.rename(folder / "inner")


_EDITS = (
    *(drop_a_table, drop_an_input, drop_a_digest_and_its_values, drop_all_digests_of_a_step),
    *(drop_an_output_everywhere, drop_a_step_everywhere),
    *(add_an_output_without_a_step, add_an_output_without_a_digest, add_a_stray_tensor),
    *(add_a_column, add_a_step_twice),
    *(cut_a_table, cut_all_tables, cut_a_column, cut_an_output),
    *(swap_two_steps, swap_two_columns),
    *(rename_an_output, rename_a_tensor, rename_a_tables_dtype),
)
OF_ANY_TRACE = {edit.__name__: _within_a_part(edit) for edit in _EDITS} | {"cut_a_file": cut_a_file}
OF_A_FOLDER = {
    damage.__name__: damage
    for damage in (
        *(drop_a_part, add_a_part, swap_two_parts, rename_a_part),
        *(nest_a_part, nest_a_damaged_trace),
    )
}

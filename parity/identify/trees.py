"""A summation tree that probing has found, as an expression, as text and as a figure."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LINES = 80
_MOST_LABELS = 80
_SHORTEST_RANGE = 4
_COLOURS = {"float32": "C0", "float64": "C2", "bfloat16": "C3", "float16": "C1"}


@dataclasses.dataclass(frozen=True, repr=False)
class SumTree:
    """Attributes:
    length: The number of terms, which are the nodes below it.
    additions: Node `length + k` adds the nodes `additions[k]`: two, or more in one fused
        addition. The last is the root.
    dtypes: For each addition, the precision in which its result goes on.
    """

    length: int
    additions: list[tuple[int, ...]]
    dtypes: list[str]

    def __repr__(self) -> str:
        return f"<a tree over {self.length:,} terms, {self._heights[-1]:,} additions deep>"

    def __str__(self) -> str:
        """Each `+` adds its entries one by one, from the top."""
        *lines, last = itertools.islice(self._lines(), _MOST_LINES + 1)
        return "\n".join([*lines, last if len(lines) < _MOST_LINES else "... and so on"])

    def expression(self, accumulator: str) -> str:
        """In the notation of `reductions.Explicit`, with the roundings below that precision."""
        words: list[str] = []
        stack: list[int | str] = [self._root]
        while stack:
            node = stack.pop()
            if isinstance(node, str) or node < self.length:
                words.append(str(node))
                continue
            dtype, (first, *others) = self._dtype(node), self._operands(node)
            words.append("(" if dtype == accumulator else f"{dtype}(")
            stack.append(")")
            for other in reversed(others):
                stack += [other, " + "]
            stack.append(first)
        return "".join(words)

    def plot(self) -> "Figure":
        """A dendrogram: the terms along the bottom, and each addition one level above its last."""
        from matplotlib.collections import LineCollection
        from matplotlib.figure import Figure

        order = list(self._terms())
        x, y = dict(zip(order, itertools.count(0.0))), self._heights
        lines: dict[str, list[list[tuple[float, float]]]] = {dtype: [] for dtype in self.dtypes}
        for node, operands in enumerate(self.additions, self.length):
            places = [x[operand] for operand in operands]
            x[node] = (min(places) + max(places)) / 2
            lines[self._dtype(node)] += [
                [(x[one], y[one]), (x[one], y[node]), (x[node], y[node])] for one in operands
            ]
        figure = Figure((10, 4), layout="constrained")
        axes = figure.subplots()
        for dtype, segments in lines.items():
            colour = _COLOURS.get(dtype, "C4")
            axes.add_collection(LineCollection(segments, color=colour, linewidth=0.8, label=dtype))
        every = -(-self.length // _MOST_LABELS)
        labels = list(map(str, order[::every]))
        axes.set_xticks(range(0, self.length, every), labels, rotation=90, fontsize=7)
        axes.set(xlim=(-1, self.length), ylim=(0, y[-1] + 0.5), ylabel="additions")
        axes.set_xlabel("position of the term")
        axes.locator_params(axis="y", integer=True)
        if lines:
            axes.legend(title="kept in", loc="upper left")
        return figure

    @property
    def _root(self) -> int:
        return self.length + len(self.additions) - 1

    @functools.cached_property
    def _heights(self) -> list[int]:
        heights = [0] * self.length
        for operands in self.additions:
            heights.append(1 + max(heights[node] for node in operands))
        return heights

    @functools.cached_property
    def _lowest(self) -> list[int]:
        lowest = list(range(self.length))
        for operands in self.additions:
            lowest.append(min(lowest[node] for node in operands))
        return lowest

    def _dtype(self, node: int) -> str:
        return self.dtypes[node - self.length]

    def _operands(self, node: int) -> list[int]:
        """Addition commutes, so this order is only for show: the running sum comes first."""
        operands = self.additions[node - self.length]
        return sorted(operands, key=lambda one: (-self._heights[one], self._lowest[one]))

    def _terms(self) -> Iterator[int]:
        stack = [self._root]
        while stack:
            if (node := stack.pop()) < self.length:
                yield node
            else:
                stack += reversed(self._operands(node))

    def _entries(self, node: int) -> list[int]:
        """What a running sum takes, in order. It ends where two like parts meet."""
        entries = self._operands(node)[::-1]
        while self._continues(node, entries[-1]):
            node = entries.pop()
            entries += self._operands(node)[::-1]
        return entries[::-1]

    def _continues(self, node: int, first: int) -> bool:
        if first < self.length or self._dtype(first) != self._dtype(node):
            return False
        operands = self._operands(node)
        is_fused = len(operands) > 2 or len(self._operands(first)) > 2
        if is_fused or operands[1] < self.length:
            return not is_fused
        return (
            self._heights[operands[1]] < self._heights[first]
            and min(self._operands(first)) >= self.length
        )

    def _lines(self) -> Iterator[str]:
        is_mixed = len(set(self.dtypes)) > 1
        stack: list[tuple[int | str, str, str]] = [(self._root, "", "")]
        while stack:
            node, lead, indent = stack.pop()
            if isinstance(node, str) or node < self.length:
                yield f"{lead}{node}"
                continue
            entries = self._entries(node)
            kind = "fused" if len(self._operands(node)) > 2 else ""
            label = " ".join(filter(None, [kind, self._dtype(node) * is_mixed]))
            rows: list[int | str] = []
            for are_terms, run in itertools.groupby(entries, lambda entry: entry < self.length):
                nodes = list(run)
                rows += [" + ".join(_ranges(nodes))] if are_terms else nodes
            if len(rows) == 1:
                yield f"{lead}{rows[0]}" + f"  [{label}]" * bool(label)
                continue
            yield f"{lead}+" + f"  [{label}]" * bool(label)
            stack.append((rows[-1], f"{indent}└─ ", f"{indent}   "))
            stack += [(row, f"{indent}├─ ", f"{indent}│  ") for row in rows[-2::-1]]


def _ranges(positions: list[int]) -> Iterator[str]:
    """Evenly spaced positions as `0 + 8 + ... + 120`."""
    start = 0
    while start < len(positions):
        end = start + 2
        while end < len(positions) and (
            positions[end] - positions[end - 1] == positions[start + 1] - positions[start]
        ):
            end += 1
        if end - start > _SHORTEST_RANGE:
            yield f"{positions[start]} + {positions[start + 1]} + ... + {positions[end - 1]}"
            start = end
        else:
            yield str(positions[start])
            start += 1

"""A generated text, with how each of its tokens was chosen."""

import dataclasses
from collections.abc import Sequence

from jaxtyping import PyTree

from loopjax.terminal import printable

# Backgrounds of the 256-colour terminal palette, from pale blue through yellow to red.
SHADES = (153, 158, 193, 229, 222, 215, 209, 203)


@dataclasses.dataclass(frozen=True)
class Generated:
    """`output` is what `generate` returns. `pieces` is each new token's text, or else its id.

    The other sequences go with the pieces, and mean what they do in a `Request`.
    """

    output: str | list[int]
    pieces: Sequence[str]
    depths: Sequence[float]
    loops: int
    # These differ by rounding between batches whose outputs are the same.
    log_probs: Sequence[float] = dataclasses.field(default=(), compare=False)
    sampling_log_probs: Sequence[float] = dataclasses.field(default=(), compare=False)
    observed: PyTree = dataclasses.field(default=None, compare=False)

    @property
    def mean_depth(self) -> float | None:
        return sum(self.depths) / len(self.depths) if self.depths else None

    def coloured(self) -> str:
        """The pieces on their depths' colours, for a terminal or a notebook's `print`."""
        return "".join(map(self._shaded, map(printable, self.pieces), self.depths))

    def legend(self) -> str:
        depths = range(1, self.loops + 1)
        return "Exit depth: " + "".join(self._shaded(f" {depth} ", depth) for depth in depths)

    def _shaded(self, text: str, depth: float) -> str:
        shade = SHADES[round((depth - 1) / max(1, self.loops - 1) * (len(SHADES) - 1))]
        # Line by line, or the colour would run on to the terminal's edge.
        lines = (line and f"\x1b[30;48;5;{shade}m{line}\x1b[0m" for line in text.split("\n"))
        return "\n".join(lines)

"""The server's say in how updates are encoded, and how it changes from attempt to attempt."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from flower_ppfl.core.ciphers.layout import Layout
from flower_ppfl.core.ciphers.sizing import Sizing, Width, choose_sizing
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.headers import Encoding
from flower_ppfl.core.protocol.server import agreement

# After this many rounds in a row that needed wider lanes, so many rounds start with them.
_WIDENED_IN_A_ROW, _WIDE_ROUNDS = 2, 8


@dataclass
class Lanes:
    """The width and the layout that one phase asks for."""

    width: Width
    start: Layout
    layout: Layout | None = None
    """The order and dtypes that all are to use, once the cohort's have differed."""
    _from_zero: set[str] = field(default_factory=set)

    def sizing(self, expected_weights: Sequence[float | None]) -> Sizing:
        return choose_sizing(self.width, expected_weights or [None], self._from_zero)

    def can_make_room(self, overflow: m.Overflow) -> bool:
        if overflow.wider:
            return self.width is not Width.DOUBLE
        return not self._from_zero >= self._known(overflow.from_zero)

    def make_room(self, overflows: Collection[m.Overflow]) -> None:
        self._from_zero |= self._known(name for o in overflows for name in o.from_zero)
        if any(overflow.wider for overflow in overflows):
            self._widen()

    def reconcile(self, encodings: Iterable[Encoding]) -> str | None:
        """Try to have nodes that differed encode alike next time. If we can, say what differed."""
        layouts = list(dict.fromkeys(encoding.layout for encoding in encodings))
        if len(layouts) > 1 and not self.layout:
            self.layout = agreement.common_layout(layouts)
            return "their dtypes differed"
        if self.width is Width.PLANNED:
            self._widen()
            return "they planned their lanes differently"
        return None

    def _known(self, names: Iterable[str]) -> set[str]:
        return {spec.name for spec in self.start.arrays}.intersection(names)

    def _widen(self) -> None:
        # In one jump: gradual steps would measure the node that does not fit.
        self.width = Width.WORD if self.width is Width.PLANNED else Width.DOUBLE


class FirstWidth:
    """Spares a model that keeps outgrowing its lanes a second upload in every round."""

    def __init__(self) -> None:
        self._widened: list[tuple[int, Width]] = []

    def of(self, server_round: int) -> Width:
        rounds = [number for number, _ in self._widened]
        in_a_row = len(rounds) == _WIDENED_IN_A_ROW and rounds[-1] - rounds[0] < len(rounds)
        recent = in_a_row and server_round <= rounds[-1] + _WIDE_ROUNDS
        return self._widened[-1][1] if recent else Width.PLANNED

    def note(self, server_round: int, needed: Width) -> None:
        if needed is not self.of(server_round):
            self._widened = [*self._widened, (server_round, needed)][-_WIDENED_IN_A_ROW:]

"""Explicit Runge-Kutta methods, as data that every backend reads."""

import json
from collections.abc import Sequence
from functools import cache

from .arguments import validate_integer


class Tableau:
    """A Butcher tableau. Row s of `a` has s entries; `c` defaults to the rows' sums.

    `error` holds the differences between `b` and an embedded method's weights, and makes the method adaptive.
    Its last stage must then be the next step's first, and `order` is that of `b`.
    """

    def __init__(
        self,
        a: Sequence[Sequence[float]],
        b: Sequence[float],
        c: Sequence[float] | None = None,
        error: Sequence[float] = (),
        order: int = 0,
    ) -> None:
        self.a = tuple(tuple(map(float, row)) for row in a)
        self.b = tuple(map(float, b))
        self.c = tuple(map(float, c if c is not None else map(sum, self.a)))
        self.error = tuple(map(float, error))
        self.order = validate_integer("order", order, 0)
        stages = len(self.b)
        if not stages or [len(row) for row in self.a] != list(range(stages)) or len(self.c) != stages:
            raise ValueError(
                f"a tableau with {stages} weights needs as many nodes, and rows of a with 0, 1, ... entries; "
                f"got {len(self.c)} nodes and rows of {[len(row) for row in self.a]}"
            )
        if self.error and (len(self.error) != stages or (*self.a[-1], 0.0) != self.b or order < 1):
            raise ValueError(
                "an adaptive tableau needs its order, an error weight for each stage, and b as a's last row"
            )
        self.key = json.dumps([self.a, self.b, self.c, self.error, self.order])
        # The last stage serves only the error estimate.
        self.fixed: Tableau = Tableau(self.a[:-1], self.b[:-1], self.c[:-1]) if self.error else self

    @staticmethod
    @cache
    def from_key(key: str) -> "Tableau":
        return Tableau(*json.loads(key))


# Tsitouras, "Runge-Kutta pairs of order 5(4) satisfying only the first column simplifying assumption", 2011.
# fmt: off
_TSIT5_B = (0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081, 2.324710524099774)
_TSIT5 = Tableau(
    a=[
        (),
        (0.161,),
        (-0.008480655492356989, 0.335480655492357),
        (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
        (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
        (5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401, -0.028269050394068383),
        _TSIT5_B,
    ],
    b=(*_TSIT5_B, 0.0),
    c=(0.0, 0.161, 0.327, 0.9, 0.9800255409045097, 1.0, 1.0),
    error=(-0.00178001105222577714, -0.0008164344596567469, 0.007880878010261995, -0.1447110071732629,
           0.5823571654525552, -0.45808210592918697, 1 / 66),
    order=5,
)
# fmt: on

METHODS = {
    "euler": Tableau([()], [1]),
    "midpoint": Tableau([(), (0.5,)], [0, 1]),
    "rk4": Tableau([(), (0.5,), (0, 0.5), (0, 0, 1)], [1 / 6, 1 / 3, 1 / 3, 1 / 6]),
    "tsit5": _TSIT5,
}
EULER = METHODS["euler"]


def get_tableau(method: str | Tableau) -> Tableau:
    if isinstance(method, Tableau):
        return method
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)} or a Tableau, got {method!r}")
    return METHODS[method]

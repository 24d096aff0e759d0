"""Runge-Kutta coefficients, each with a continuous extension that keeps the method's order.

Tsitouras (2011); Dormand and Prince (1980), with Shampine's (1986) extension; Bogacki and Shampine
(1989); Kværnø (2004).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

Row: TypeAlias = Sequence[float]


@dataclass(frozen=True, eq=False)
class Tableau:
    """A method whose first stage is the slope at the start of the step."""

    order: int
    a: Sequence[Row]  # below the diagonal, from the second stage on
    b: Row
    dense: Sequence[Row]  # the stages' weights at θ, as the coefficients of θ, θ², ...
    error: Row | None = None  # b less the embedded method's weights
    diagonal: float = 0.0

    @property
    def nodes(self) -> list[float]:
        # A sum that rounds past 1 would evaluate the field beyond a stop.
        sums = (sum(row) + self.diagonal for row in self.a)
        return [0.0, *(1.0 if abs(node - 1) < 1e-12 else node for node in sums)]

    @property
    def ends_on_last_stage(self) -> bool:
        """Whether the last stage is the slope at the end, and only error and extension need it."""
        return [*self.a[-1], 0] == list(self.b) if self.a else False


def linear(order: int, a: Sequence[Row], b: Row) -> Tableau:
    """Return a method with straight lines between its steps."""
    return Tableau(order, a, b, [b])


def _hermite(order: int, a: Sequence[Row], error: Row, bubble: Row) -> Tableau:
    """Extend by the cubic through both ends' values and slopes, plus `θ²(1 - θ)² bubble`."""
    b = [*a[-1], 0]
    first, last = [1, *[0] * len(a)], [*[0] * len(a), 1]
    terms = list(zip(b, first, last, bubble, strict=True))
    squares = [3 * w - 2 * start - end + d for w, start, end, d in terms]
    cubes = [-2 * w + start + end - 2 * d for w, start, end, d in terms]
    return Tableau(order, a, b, [first, squares, cubes, bubble], error)


# fmt: off
EULER = linear(1, [], [1])

HEUN = Tableau(2, [[1]], [1 / 2, 1 / 2], [[1, 0], [-1 / 2, 1 / 2]])

RK4 = Tableau(
    4,
    [[1 / 2], [0, 1 / 2], [0, 0, 1]],
    [1 / 6, 1 / 3, 1 / 3, 1 / 6],
    [[1, 0, 0, 0], [-3 / 2, 1, 1, -1 / 2], [2 / 3, -2 / 3, -2 / 3, 2 / 3]],
)

BOSH3 = _hermite(
    3,
    [[1 / 2], [0, 3 / 4], [2 / 9, 1 / 3, 4 / 9]],
    error=[-5 / 72, 1 / 12, 1 / 9, -1 / 8],
    bubble=[0, 0, 0, 0],
)

DOPRI5 = _hermite(
    5,
    [
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
    ],
    error=[71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40],
    bubble=[
        -12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072,
        701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423,
    ],
)

TSIT5 = _hermite(
    5,
    [
        [0.161],
        [-0.008480655492356989, 0.335480655492357],
        [2.8971530571054935, -6.359448489975075, 4.3622954328695815],
        [5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525],
        [5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
         -0.028269050394068383],
        [0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081,
         2.324710524099774],
    ],
    error=[
        0.001780011052225777, 0.0008164344596567469, -0.007880878010261995, 0.1447110071732629,
        -0.5823571654525552, 0.45808210592918697, -1 / 66,
    ],
    bubble=[
        -1.0530884977290216, 0.1017, 2.490627285651253, -16.548102889244902, 47.37952196281928,
        -34.87065786149661, 2.5,
    ],
)

_KVAERNO5: list[Row] = [
    [0.26],
    [0.13, 0.8403332099679081],
    [0.22371961478320504, 0.476755323197997, -0.06470895363112615],
    [0.1664856432324832, 0.1045001884159172, 0.03631482272098715, -0.13090704451073998],
    [0.13855640231268224, 0, -0.04245337201752043, 0.02446657898003141, 0.6194303907248068],
    [0.1365975117764029, 0, -0.05496908796538376, -0.04118626728321046, 0.629933048990164,
     0.06962479448202728],
]
KVAERNO5 = Tableau(
    5,
    _KVAERNO5,
    [*_KVAERNO5[-1], 0.26],
    # Of order 4, and bounded as the stiffness grows.
    dense=[
        [0.9879328764302995, 0, -0.07709909671266942, -0.404433526983002,
         0.06469829362651544, 0.16361971249222423, 0.2652817411466326],
        [-2.0751818443614045, 0, 0.8226350854882348, -0.7719664500568367,
         3.2737868476044367, -0.5461595062615053, -0.7031141324129253],
        [1.7294155239424058, 0, -1.6564642841865527, 2.473858162995843,
         -4.2029587876028, 0.5359639437463793, 1.1201854411047223],
        [-0.5055690442348978, 0, 0.8559592074456035, -1.3386444532392145,
         1.4944066953620114, -0.08379935549507096, -0.4223530498384296],
    ],
    error=[
        high - low
        for high, low in zip([*_KVAERNO5[-1], 0.26], [*_KVAERNO5[-2], 0.26, 0], strict=True)
    ],
    diagonal=0.26,
)
# fmt: on

"""A published claim, or a goal of the package's own, as `claims.toml` records it."""

from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from statistics import mean

import numpy as np
from numpy.typing import ArrayLike

from pneumo_keras.evaluation.metrics import ALL_METRICS, BOUNDED_METRICS
from pneumo_keras.messages import InputError

NON_NUMERIC_KINDS = ("choice", "statement")
KINDS = ("rate", "best-of", "exact", "bound", *NON_NUMERIC_KINDS, "goal", "informational")


@dataclass(frozen=True)
class Claim:
    """One entry of `claims.toml`. Its `kind` selects the rule by which it is judged."""

    name: str
    kind: str
    printed: str  # digit for digit, such as "90.38%" or "1.7772E-07"
    where: str
    better: str = ""  # "higher" or "lower"; a bound holds when the measured value is on that side
    rounded_to: float | None = None  # if not to the last printed digit
    note: str = ""
    headline: bool = False  # shown on the scoreboard; one published claim per paper
    # A claim that rests on predictions names its metric and rows. The notebook measures the others.
    metric: str = ""
    model: str = ""
    split: str = ""
    subset: str = "test"  # or "all"
    counts: str = ""  # where the paper gives them, such as "563/586". Several, joined by " and ", are averaged
    released_model: str = ""  # for a rate: the `model` of the predictions of a model that the authors released

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"Claim '{self.name}': kind must be one of {', '.join(KINDS)}.")
        if self.kind in ("rate", "best-of", "bound", "goal") and self.better not in ("higher", "lower"):
            raise InputError(f"Claim '{self.name}': better must be 'higher' or 'lower'.")
        if self.kind in ("rate", "best-of") and not (self.metric and self.model and self.split):
            raise InputError(f"Claim '{self.name}': a {self.kind} claim needs a metric, a model and a split.")
        valid_metrics = BOUNDED_METRICS if self.kind in ("rate", "goal") else ALL_METRICS
        if self.metric and self.metric not in valid_metrics:
            raise InputError(
                f"Claim '{self.name}': metric must be one of {', '.join(valid_metrics)}, not '{self.metric}'."
            )
        if self.released_model and self.released_model == self.model:
            raise InputError(f"Claim '{self.name}': released_model must differ from model, '{self.model}'.")
        try:
            self.value  # noqa: B018
        except (ArithmeticError, ValueError):
            raise InputError(f"Claim '{self.name}': '{self.counts or self.printed}' is not a number.") from None

    @property
    def _decimal(self) -> Decimal:
        return Decimal(self.printed.replace(",", "").rstrip("%")).scaleb(-2 if self.printed.endswith("%") else 0)

    @property
    def value(self) -> float:
        """The most exact value that the paper gives, or NaN if the claim is not numeric."""
        if self.kind in NON_NUMERIC_KINDS:
            return np.nan
        if self.counts:
            return float(mean(map(Fraction, self.counts.split(" and "))))
        return float(self._decimal)

    @property
    def tolerance(self) -> float:
        """The largest rounding error of `value`."""
        if self.counts:
            return 1e-12
        return (self.rounded_to or 10.0 ** int(self._decimal.as_tuple().exponent)) / 2 * (1 + 1e-9)

    @property
    def published(self) -> str:
        """The printed text, followed by the exact value if the paper gives counts."""
        if not self.counts:
            return self.printed
        source = f"the mean of {self.counts}" if " and " in self.counts else self.counts
        return f"{self.printed} ({source} = {self.format(self.value)})"

    def matches(self, value: float) -> bool:
        """Return whether `value` equals the published value, up to its rounding."""
        return abs(value - self.value) <= self.tolerance

    def count_reaching(self, values: ArrayLike) -> int:
        """Return how many of `values` match the published value or are better."""
        direction = 1 if self.better == "higher" else -1
        return int((direction * (np.asarray(values) - self.value) >= -self.tolerance).sum())

    def format(self, value: float) -> str:
        """Return `value` in the notation of the printed number."""
        if np.isnan(value) or self.kind == "statement":
            return ""
        if self.kind == "choice":
            return f"best in {value:.0%} of the rounds"
        mantissa, exponent, _ = self.printed.upper().rstrip("%").partition("E")
        decimals = len(mantissa.partition(".")[2])
        if self.counts:
            decimals = max(decimals, 2)
        if self.kind != "exact":  # "5" must not hide whether the value is 4.6 or 5.4
            decimals = max(decimals, 1 if self.value > 1 or self.printed.endswith("%") else 3)
        notation = "E" if exponent else "f"
        if self.printed.endswith("%"):
            notation = "%"
        separator = "," if "," in self.printed else ""
        return f"{value:{separator}.{decimals}{notation}}"

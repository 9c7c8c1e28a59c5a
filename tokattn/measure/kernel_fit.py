"""Fits constants to measured times, so that the ratios between the two are near 1."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

Times = Float[np.ndarray, "N"]
ROBUST_FROM = 0.05  # larger errors count by their size and not its square, as in a mean error
HIGHEST = {
    "compute_share": 1.0,
    "bandwidth_share": 1.0,
    "sharpness": 8.0,
    "launch_share": 1.5,
    "stall_share": 1.0,
}
LOWEST = {"sharpness": 1.0}


def fitted(
    start: list[Any],
    predict: Callable[..., Times],
    measured: Times,
    fixed: tuple[str, ...] = (),
    pull: float = 0,
) -> list[Any]:
    """`start` holds dataclasses of constants. Any that is 0 or `fixed` stays; `pull` draws the rest back."""
    from scipy.optimize import least_squares

    free = [
        (at, name)
        for at, one in enumerate(start)
        for name, value in vars(one).items()
        if value and name not in fixed
    ]
    low = np.log([LOWEST.get(name, 1e-30) for _, name in free])
    high = np.log([HIGHEST.get(name, 1e30) for _, name in free])
    first = np.clip(np.log([getattr(start[at], name) for at, name in free]), low + 1e-3, high - 1e-3)

    def constants(logs: Float[np.ndarray, "K"]) -> list[Any]:
        changes: list[dict[str, float]] = [{} for _ in start]
        for (at, name), value in zip(free, np.exp(logs), strict=True):
            changes[at][name] = float(value)
        return [dataclasses.replace(one, **own) for one, own in zip(start, changes, strict=True)]

    def errors(logs: Float[np.ndarray, "K"]) -> Times:
        return np.concatenate([predict(*constants(logs)) / measured - 1, pull * (logs - first)])

    found = least_squares(errors, first, bounds=(low, high), loss="soft_l1", f_scale=ROBUST_FROM, max_nfev=50)
    return [rounded(one) for one in constants(found.x)]


def rounded(constants: Any) -> Any:
    return dataclasses.replace(
        constants, **{name: float(f"{value:.3g}") for name, value in vars(constants).items()}
    )


def mean_error(predicted: Times, measured: Times) -> float:
    return float(np.mean(abs(predicted / measured - 1)))


def range_of(predicted: Times, measured: Times) -> tuple[float, float]:
    """What nine in ten of these measurements lie within, as multiples of their predictions."""
    low, high = np.quantile(measured / predicted, [0.05, 0.95])
    return round(min(float(low), 1.0), 2), round(max(float(high), 1.0), 2)

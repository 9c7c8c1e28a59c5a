"""Tokens as HTML. It needs no script, so it works alike in a report, a notebook and the explorer."""

import base64
import functools
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from jaxtyping import Float

from tokattn.units import human

VECTORS = {
    "embedding": "embedding row",
    "position_vector": "position vector",
    "input": "the model's input",
    "query": "query, first head",
    "angles": "angle of each pair",
    "rotated_query": "rotated query",
}
SCHEMES = {
    "learned": "The input is the embedding row plus a learned row for the position.",
    "sinusoidal": "The input is the embedding row, times √width, plus sines and cosines of the position.",
    "rope": "RoPE adds nothing to the input. In each layer it turns pairs of query and key entries.",
    "alibi": "ALiBi adds nothing to the input. In each layer it lowers a score by the tokens' distance.",
    "none": "Without positions, the input is the embedding row.",
}
KEY = "␣ is a space, ↵ a line ending, and ‹E4› one byte of a character."
COLOUR_MAP = "RdBu_r"


def scheme_note(position: str, own: str) -> str:
    swapped = f" The model's own scheme is {own}: this one is put on its weights only to show how it works."
    return SCHEMES[position] + (swapped if position != own else "")


def colour_limit(values: Float[np.ndarray, "..."]) -> float:
    """A few entries are far larger than the rest, and would leave those white."""
    return float(np.quantile(abs(values), 0.98)) or 1.0


def _strip(vector: Sequence[float]) -> str:
    """A PNG with a pixel for each entry."""
    from matplotlib.image import imsave

    values, buffer = np.array([vector]), io.BytesIO()
    limit = colour_limit(values)
    imsave(buffer, values, -limit, limit, COLOUR_MAP, "png", metadata={"Software": ""})
    return base64.b64encode(buffer.getvalue()).decode()


@functools.cache
def _macros() -> Any:
    loader = jinja2.PackageLoader("tokattn", "embeddings")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"strip": _strip, "norm": lambda vector: math.hypot(*vector)}
    environment.globals |= {"vectors": VECTORS, "human": human, "key": KEY}
    return environment.get_template("views.html.jinja").module


def tokens(title: str, rows: Sequence[Mapping[str, Any]], note: str = "") -> str:
    """Tokens to click on. The rows are those of `vectors.token_rows`, with or without vectors."""
    return str(_macros().tokens(title, rows, note))


def regrouping(rows: Sequence[Mapping[str, Any]]) -> str:
    """A sentence after each merge that changes it."""
    return str(_macros().regrouping(rows))


def facts(rows: Mapping[str, str], notes: Sequence[str] = ()) -> str:
    return str(_macros().facts(rows, notes))

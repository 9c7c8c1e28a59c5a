"""`tokattn.bill`, and the totals that are drawn from its rows."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokattn.errors import UserError
from tokattn.prompt_cache.billing.difference import difference
from tokattn.prompt_cache.billing.ledger import Ledger
from tokattn.prompt_cache.billing.trace import Source
from tokattn.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_TOKENIZER = "o200k_base"
WHAT_IFS = {
    "cost_usd": "as billed",
    "replayed_usd": "as sent, replayed",
    "no_cache_usd": "no caching",
    "ttl_5m_usd": "5-minute TTL",
    "ttl_1h_usd": "1-hour TTL",
    "better_breakpoints_usd": "better breakpoints",
    "other_model_usd": "another model",
}


@dataclass(frozen=True, repr=False)
class Bill:
    table: "pd.DataFrame"  # a row for each request, in order of time
    prices: "pd.DataFrame"  # a row for each model: dollars a million tokens, and the calls that repay a write
    _difference: Callable[[int, int], str]

    def __repr__(self) -> str:
        estimated, partial = self.table.estimated.sum(), self.table.uncounted.notna().sum()
        counts = (
            f"{len(self.table):,} requests, {estimated:,} estimated, {partial:,} with something uncounted"
        )
        return f"<Bill: ${self.total_usd:,.6f} for {counts}>"

    @property
    def total_usd(self) -> float:
        return float(self.table.cost_usd.sum())

    @property
    def what_ifs(self) -> dict[str, float]:
        """The total of each column of dollars."""
        return {column: float(self.table[column].sum()) for column in WHAT_IFS if column in self.table}

    def difference(self, line: int) -> str:
        """The text around the first change in a request that missed as `changed`, under what it had been."""
        earlier = self.table.changed_from_line[self.table.line == line].dropna()
        if earlier.empty:
            raise UserError(f"line {line} did not miss as `changed`: take one from the table that did")
        return self._difference(int(earlier.iloc[0]), int(line))


def bill(
    trace: Source,
    *,
    tokenizer: str | Tokenizer = DEFAULT_TOKENIZER,
    token_inflation: float = 1.0,
    other_model: str | None = None,
    prices: Mapping[str, Mapping[str, float]] | None = None,
    min_tokens: Mapping[str, int] | None = None,
    timezone: str | None = None,
) -> Bill:
    """Prices a trace: a JSON Lines file, or dicts, each with `time`, `request` and optionally `usage`."""
    import pandas as pd

    ledger = Ledger(trace, tokenizer, token_inflation, other_model, prices or {}, min_tokens or {}, timezone)
    price_list = pd.DataFrame(ledger.price_list())
    table = pd.DataFrame(ledger.rows()).astype({"output_tokens": "Int64", "changed_from_line": "Int64"})
    return Bill(table, price_list, functools.partial(difference, trace, ledger.catalogue))

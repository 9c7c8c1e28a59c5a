"""The bill's rows: each call as it was sent, and under each what-if."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tokattn.errors import UserError
from tokattn.prompt_cache.billing import history, misses, replay, trace
from tokattn.prompt_cache.billing.blocks import Blocks
from tokattn.prompt_cache.billing.body import TTLS_S
from tokattn.prompt_cache.billing.misses import Miss
from tokattn.prompt_cache.billing.models import (
    Catalogue,
    Model,
    Scheme,
    Tokens,
    calls_to_pay_off,
    cost_usd,
    rates,
)
from tokattn.prompt_cache.billing.replay import Prompt, Replay
from tokattn.tokens.tokenizer import Tokenizer

Row = dict[str, Any]
Pricer = Callable[[Model, Tokens], float]


class Ledger:
    """Reads and checks the whole trace first, so that a bad line leaves no half bill behind."""

    def __init__(
        self,
        source: trace.Source,
        tokenizer: str | Tokenizer,
        token_inflation: float,
        other_model: str | None,
        prices: Mapping[str, Any],
        min_tokens: Mapping[str, Any],
        timezone: str | None,
    ) -> None:
        if not 0.01 <= token_inflation <= 100:
            raise UserError(f"token_inflation={token_inflation} must be 0.01 to 100: 1.35 is 35% more tokens")
        self.inflation, self.catalogue = token_inflation, Catalogue(prices, min_tokens)
        self.other = self.catalogue.find(other_model) if other_model else None
        self.calls, self.digest = trace.read(source, self.catalogue, Blocks(tokenizer), trace.Clock(timezone))
        self.catalogue.require_overrides_used()
        automatic = any(model.scheme is Scheme.AUTOMATIC for model in self.catalogue.used.values())
        history.link(self.calls, within_blocks=automatic)

    def price_list(self) -> list[Row]:
        """Each model's standard rates at the end of the trace, and the calls that repay a write."""
        rows = []
        for model in self.catalogue.used.values():
            rate = rates(model.prices(self.calls[-1].date))
            row: Row = {"model": model.name, **{f"{name}_usd": value for name, value in rate.items()}}
            if model.scheme is not Scheme.NONE:
                writes = {
                    "pay_off": rate.get("cache_write", rate["input"]),
                    "pay_off_1h": rate.get("cache_write_1h"),
                }
                row["min_tokens"] = model.min_tokens
                for name, write in writes.items():
                    if write is not None:
                        row[f"{name}_calls"] = calls_to_pay_off(rate["input"], write, rate["cache_read"])
            rows.append(row)
        return rows

    def rows(self) -> Iterator[Row]:
        """Can be read once: it lets go of each call, to make room for that call's row."""
        sent = Replay(replay.as_sent)  # never swept: its expired entries explain misses
        what_ifs = {
            "no_cache_usd": Replay(lambda call: []),
            **{f"ttl_{name}_usd": Replay(replay.with_ttl(ttl_s)) for name, ttl_s in TTLS_S.items()},
            "better_breakpoints_usd": Replay(replay.with_hindsight),
        }
        if self.other:
            what_ifs["other_model_usd"] = Replay(replay.for_model(self.other), self.other)
        self.calls.reverse()
        while self.calls:
            call = self.calls.pop()
            prompt = Prompt.of(call, self.inflation)
            held = sent.entries.held
            ends = (end for end in range(len(call.blocks), 0, -1) if prompt.keys[end] in held)
            written = next(((end, held[prompt.keys[end]]) for end in ends), None)
            tokens, hit = sent.run(prompt)
            price = _pricer(call)
            row = self._row(
                call, self._with_output(call, tokens), misses.explain(prompt, hit, written), price
            )
            for column, what_if in what_ifs.items():
                what_if.entries.sweep(call.time_s)
                row[column] = price(
                    what_if.model or call.model, self._with_output(call, what_if.run(prompt)[0])
                )
            call.shared.clear()  # or each call would keep all those before it
            yield row

    def _with_output(self, call: trace.Call, tokens: Tokens) -> Tokens:
        output = round((call.output_tokens or 0) * self.inflation)
        return tokens._replace(output=output, extras=call.logged.extras if call.logged else ())

    def _row(self, call: trace.Call, replayed: Tokens, miss: Miss | None, price: Pricer) -> Row:
        billed = call.logged or replayed
        if replayed.cache_read and not billed.cache_read:
            miss = Miss("unexplained", "the rules give a hit, and the log shows none")
        elif billed.cache_read and not replayed.cache_read:
            miss = None  # a request outside the trace wrote it
        return {
            "line": call.line,
            "time_s": call.time_s,
            "model": call.model.name,
            "estimated": call.logged is None,
            "input_tokens": billed.input,
            "cache_read_tokens": billed.cache_read,
            "cache_write_tokens": billed.cache_write,
            "cache_write_1h_tokens": billed.cache_write_1h,
            "output_tokens": None if call.output_tokens is None else billed.output,
            "cost_usd": price(call.model, billed),
            "miss": miss and miss.kind,
            "miss_detail": miss and miss.detail,
            "changed_block": miss and miss.block,
            "changed_from_line": miss and miss.from_line,
            "uncounted": ", ".join(_uncounted(call)) or None,
            "replayed_usd": price(call.model, replayed),
        }


def _pricer(call: trace.Call) -> Pricer:
    """Pricing is the slowest step of a row, and what-ifs often come to the same tokens."""
    return functools.cache(lambda model, tokens: cost_usd(model.prices(call.date, call.tier), tokens))


def _uncounted(call: trace.Call) -> Iterator[str]:
    """What the call's cost leaves out."""
    if call.logged is None:
        yield from sorted({name for block in call.blocks for name in block.uncounted})
    if call.output_tokens is None:
        yield "output"
    listed = call.model.listing.get_prices
    for key, value in call.tier:
        if listed(call.date, {key: value}) == listed(call.date):
            yield f"the price of {key}={value}"

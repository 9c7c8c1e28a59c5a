"""Why a call did not read all that an earlier call had already sent."""

from typing import NamedTuple

from tokattn.prompt_cache.billing.body import ORDER
from tokattn.prompt_cache.billing.models import Scheme
from tokattn.prompt_cache.billing.replay import Prompt
from tokattn.prompt_cache.billing.trace import Call
from tokattn.prompt_cache.prefixes import Entry


class Miss(NamedTuple):
    kind: str
    detail: str
    block: str | None = None  # the first that changed
    from_line: int | None = None  # the request that it differs from


def _expired(idle_s: float, ttl_s: float) -> Miss:
    return Miss("expired", f"unused for {idle_s:,.0f} s, and the TTL is {ttl_s:,.0f} s")


def _changed(call: Call, earlier: Call, index: int) -> Miss:
    # If a block was removed, the one in its place is innocent: name the one that comes sooner in a body.
    places = (call.places[index], earlier.places[index])
    block = min(places, key=lambda place: ORDER.index(place.partition("[")[0]))
    return Miss("changed", f"{block} differs from line {earlier.line}", block, earlier.line)


def _unread(prompt: Prompt, end: int, entry: Entry[int]) -> Miss:
    call = prompt.call
    if not entry.is_live(call.time_s):
        return _expired(call.time_s - entry.used_s, entry.ttl_s)
    later = [
        prompt.positions[mark.blocks] - prompt.positions[end] for mark in call.marks if mark.blocks >= end
    ]
    where = f"{later[0]} positions before the next breakpoint" if later else "after the last breakpoint"
    return Miss("out_of_reach", f"the entry at {call.places[end - 1]} lies {where}")


def explain(prompt: Prompt, hit: float, written: tuple[int, Entry[int]] | None) -> Miss | None:
    """`written` is the prompt's longest prefix that had an entry, live or not, when the call arrived."""
    call, model = prompt.call, prompt.call.model
    if model.scheme is Scheme.NONE:
        return Miss("no_cache", "this model has no price for cached tokens")
    if not call.marks:
        return Miss("no_breakpoint", "the request marks nothing for caching")
    last = call.marks[-1].blocks
    if (length := prompt.tokens[last]) < model.min_tokens:
        return Miss("too_short", f"{length:,} tokens to cache, and the minimum is {model.min_tokens:,}")
    if not call.shared:
        return Miss("first", "the first request to this model")
    if written and written[0] > hit:
        return _unread(prompt, *written)
    depth, earlier = call.shared[-1]
    worth_reading = (repeated := prompt.tokens_at(depth)) >= model.min_tokens
    if model.scheme is Scheme.AUTOMATIC and worth_reading and depth > hit:
        return _expired(call.time_s - earlier.time_s, earlier.marks[-1].ttl_s)
    if hit >= last:
        return None
    if earlier.marks and depth < min(last, earlier.marks[-1].blocks):
        return _changed(call, earlier, int(depth))
    if hit:
        return None
    if not worth_reading:
        return Miss(
            "too_short", f"{repeated:,} tokens were sent before, and the minimum is {model.min_tokens:,}"
        )
    return Miss("not_written", f"line {earlier.line} sent this prefix, but no breakpoint wrote it")

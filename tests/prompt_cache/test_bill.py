"""Expected figures are worked out from the providers' published rules and prices."""

import json
import random
import shutil

import pandas as pd
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

import tokattn
from tokattn.prompt_cache.billing import example, trace
from tokattn.prompt_cache.billing.models import calls_to_pay_off

SONNET = "claude-sonnet-4-6"  # $3 in, $0.30 read, $3.75 and $6 to write, $15 out; caches from 1,024 tokens
START = 1_788_253_200
SPLIT = ["input_tokens", "cache_read_tokens", "cache_write_tokens"]
BY_TTL = ("ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def text(name, tokens=100, ttl=None):
    """A block of exactly that many tokens, at four bytes each."""
    mark = {"cache_control": {"type": "ephemeral", "ttl": ttl}} if ttl else {}
    return {"type": "text", "text": str(name).ljust(4 * tokens, "."), **mark}


def line(time, *blocks, model=SONNET, usage=None, **body):
    request = {"model": model, "messages": [{"role": "user", "content": list(blocks)}], **body}
    return {"time": START + time if isinstance(time, int) else time, "request": request, "usage": usage}


def numbered(time, count, *marked):
    return line(time, *(text(n, 200, "5m" if n in marked else None) for n in range(1, count + 1)))


def bill(*lines, **settings):
    return tokattn.bill(lines, **{"tokenizer": "four_bytes"} | settings)


def split(result):
    return result.table[SPLIT].to_numpy().tolist()


def misses(result):
    return result.table.miss.fillna("").tolist()


def test_logged_usage_is_billed_as_logged_and_needs_no_tokenizer():
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 12_304, "output_tokens": 550}
    entry = line(0, text("a", ttl="5m"), model="claude-3-7-sonnet-20250219", usage=usage)
    result = bill(entry, tokenizer="there is no such tokenizer", token_inflation=1.35)
    assert result.total_usd == pytest.approx(0.054399, abs=1e-12)
    assert split(result) == [[3, 0, 12_304]] and not result.table.estimated.any()
    assert result.what_ifs["no_cache_usd"] == pytest.approx(1.35 * (12_307 * 3 + 550 * 15) / 1e6, rel=1e-3)


@pytest.mark.parametrize(
    "model, usage, body, micro_usd",
    [
        (SONNET, {"cache_creation_input_tokens": 1000}, {"cache_control": {"ttl": "1h"}}, 6000),
        (SONNET, {"cache_creation": dict.fromkeys(BY_TTL, 100)}, {}, 975),
        (SONNET, {"server_tool_use": {"web_search_requests": 2}, "cache_creation": None}, {}, 20_000),
        ("claude-sonnet-4-5", {"cache_read_input_tokens": 300_000.0}, {}, 180_000),  # the long-context rate
        ("claude-haiku-4-5", {"input_tokens": 1000, "service_tier": "batch"}, {}, 500),
        ("gpt-4o", {"prompt_tokens": 3000, "prompt_tokens_details": {"cached_tokens": 2048}}, {}, 4940),
        ("gpt-6-sol", {"prompt_tokens": 30, "prompt_tokens_details": {"cache_write_tokens": 20}}, {}, 70),
        ("gpt-audio", {"prompt_tokens": 30, "prompt_tokens_details": {"audio_tokens": 20}}, {}, 665),
        ("gpt-5.5", {"prompt_tokens": 1000}, {"service_tier": "flex"}, 2500),
    ],
)  # fmt: skip
def test_each_form_of_usage_is_priced(model, usage, body, micro_usd):
    usage = {"input_tokens": 0, "output_tokens": 0} | usage
    result = bill(line("2026-11-01T00:00:00Z", text("a"), model=model, usage=usage, **body))
    assert result.total_usd == pytest.approx(micro_usd / 1e6)
    assert result.table.uncounted.isna().all()


def test_the_look_back_is_twenty_positions_counting_the_breakpoint():
    start = [numbered(0, 10, 10), numbered(1, 15, 15)]
    too_far = bill(*start, numbered(2, 35, 35))
    assert split(too_far) == [[0, 0, 2000], [0, 2000, 1000], [0, 0, 7000]]
    assert misses(too_far) == ["first", "", "out_of_reach"]
    assert split(bill(*start, numbered(2, 34, 34)))[2] == [0, 3000, 3800]
    assert split(bill(*start, numbered(2, 35, 15, 35)))[2] == [0, 3000, 4000]


def test_a_run_of_tool_calls_is_one_position():
    uses = [{"type": "tool_use", "id": str(n), "name": "f", "input": {}} for n in range(30)]
    result = bill(line(0, text("a", 2000, "5m")), line(1, text("a", 2000), *uses, text("b", ttl="5m")))
    assert result.table.cache_read_tokens.tolist() == [0, 2000]


def test_a_hit_renews_the_ttl():
    result = bill(*(line(time, text("a", 2000, "5m")) for time in (0, 299, 598, 899)))
    assert misses(result) == ["first", "", "", "expired"]
    assert result.table.cost_usd.tolist() == pytest.approx([0.0075, 0.0006, 0.0006, 0.0075])
    assert result.what_ifs == pytest.approx(
        {
            "cost_usd": 0.0162,
            "replayed_usd": 0.0162,
            "no_cache_usd": 0.024,
            "ttl_5m_usd": 0.0162,
            "ttl_1h_usd": 0.012 + 3 * 0.0006,
            "better_breakpoints_usd": 0.0075 + 2 * 0.0006 + 0.006,  # the last write is never read
        }
    )


def test_mixed_ttls_are_billed_apart_and_expire_apart():
    blocks = text("a", 2000, "1h"), text("b", 1000, "5m"), text("c", 10)
    result = bill(line(0, *blocks), line(1000, *blocks))
    assert split(result) == [[10, 0, 3000], [10, 2000, 1000]]
    assert result.table.cost_usd.tolist() == pytest.approx([0.01578, 0.00438])
    assert misses(result) == ["first", "expired"]


@pytest.mark.parametrize(
    "model, minimum", [(SONNET, 1024), ("claude-opus-4-7", 2048), ("claude-haiku-4-5", 4096)]
)
def test_a_prefix_under_the_models_minimum_is_not_cached(model, minimum):
    short, enough = (
        [line(t, text("a", n, "5m"), model=model) for t in (0, 1)] for n in (minimum - 1, minimum)
    )
    assert misses(bill(*short)) == ["too_short"] * 2 and split(bill(*short))[1] == [minimum - 1, 0, 0]
    assert split(bill(*enough))[1] == [0, minimum, 0]
    assert split(bill(*short, min_tokens={model: 10}))[1] == [0, minimum - 1, 0]


TOOLS = [{"name": "f", "description": "." * 8000}, {"name": "g", "cache_control": {"type": "ephemeral"}}]


@pytest.mark.parametrize(
    "change, block, sections_read",
    [
        ({"tools": [TOOLS[0] | {"name": "h"}, TOOLS[1]]}, "tools[0]", 0),
        ({"tools": [TOOLS[0] | {"cache_control": {"type": "ephemeral"}}]}, "tools[1]", 0),
        ({"system": [text("other", 1000, "5m")]}, "system[0]", 1),
        ({"speed": "fast"}, "speed", 1),
        ({"tool_choice": {"type": "any"}}, "tool_choice", 2),
        ({"thinking": {"type": "adaptive"}}, "thinking", 2),
        (
            {"messages": [{"role": "assistant", "content": [text("m", 500, "5m")]}]},
            "messages[0].content[0]",
            2,
        ),
    ],
)
def test_a_change_voids_its_section_and_those_after(change, block, sections_read):
    first = line(0, text("m", 500, "5m"), tools=TOOLS, system=[text("s", 1000, "5m")])
    table = bill(first, {"time": START + 1, "request": first["request"] | change}).table
    whole = table.cache_write_tokens[0]
    assert table.cache_read_tokens[1] == [0, whole - 1500, whole - 500][sections_read]
    assert (table.miss[1], table.changed_block[1]) == ("changed", block)


def test_the_spelling_of_a_block_does_not_matter_but_its_model_does():
    plain = line(0, cache_control={"type": "ephemeral"}, messages=[{"role": "user", "content": "a" * 8000}])
    spelled = {"text": "a" * 8000, "citations": None, "cache_control": {"type": "ephemeral"}, "type": "text"}
    result = bill(
        plain, line(1, spelled, model=f"{SONNET}-20260217"), line(2, spelled, model="claude-sonnet-5")
    )
    assert result.table.cache_read_tokens.tolist() == [0, 2000, 0]


def test_older_models_drop_thinking_when_the_user_speaks_again():
    def lines(model):
        thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, text("b")]}
        result = {"role": "user", "content": [{"type": "tool_result", "content": [text("c", ttl="5m")]}]}
        messages = [{"role": "user", "content": [text("a", 2000)]}, thought, result]
        longer = [*messages, {"role": "user", "content": "go on"}]
        return line(0, model=model, messages=messages), line(1, model=model, messages=longer)

    assert misses(bill(*lines(SONNET)))[1] == "" and misses(bill(*lines("claude-sonnet-4-5")))[1] == "changed"


def test_better_breakpoints_leave_out_a_trailing_timestamp():
    result = bill(*(line(t, text("stable", 5000), text(f"now {t}", 10, "5m")) for t in range(10)))
    assert misses(result) == ["first"] + ["changed"] * 9
    assert result.total_usd == pytest.approx(10 * 5010 * 3.75e-6)
    assert result.what_ifs["better_breakpoints_usd"] == pytest.approx((5000 * (3.75 + 9 * 0.3) + 300) / 1e6)


def test_a_trace_without_breakpoints_shows_what_caching_would_save():
    result = bill(*(line(t, text("a", 5000)) for t in range(2)), other_model="claude-haiku-4-5")
    assert misses(result) == ["no_breakpoint"] * 2
    assert result.what_ifs["ttl_5m_usd"] == pytest.approx(5000 * 4.05e-6)
    assert result.what_ifs["other_model_usd"] == pytest.approx(0.01)


def test_another_model_brings_its_own_minimum_and_rules():
    lines = [line(t, text("a", 2000, "5m")) for t in range(2)]
    assert bill(*lines, other_model="claude-haiku-4-5").what_ifs["other_model_usd"] == pytest.approx(0.004)
    on_openai = bill(*lines, other_model="gpt-4o").what_ifs["other_model_usd"]
    assert on_openai == pytest.approx((2080 * 2.5 + 1920 * 1.25) / 1e6)


def test_openai_caches_unasked_in_steps_of_128_even_inside_a_message():
    def ask(time, question, **body):
        content = "document".ljust(4 * 3040, ".") + question.ljust(4 * 460, "?")
        return line(time, model="gpt-4o", messages=[{"role": "user", "content": content}], **body)

    result = bill(
        ask(0, "a"), ask(1, "a"), ask(2, "b"), ask(900, "b", prompt_cache_retention="24h"), ask(9000, "b")
    )
    assert split(result) == [[3500, 0, 0], [44, 3456, 0], [556, 2944, 0], [3500, 0, 0], [44, 3456, 0]]
    assert misses(result) == ["first", "", "changed", "expired", ""]


def test_newer_openai_models_charge_for_writes_and_count_exactly():
    blocks = [text(n, 50) for n in range(60)]
    result = bill(line(0, *blocks[:30], model="gpt-6-sol"), line(1700, *blocks, model="gpt-6-sol"))
    assert split(result) == [[0, 0, 1500], [0, 1500, 1500]]
    assert result.total_usd == pytest.approx((3000 * 2.5 + 1500 * 0.2) / 1e6)


def test_a_replay_of_logged_usage_gives_the_logged_bill_back():
    lines = json.loads(json.dumps(list(example.conversation())))
    estimate = bill(*lines, token_inflation=1.2)
    for entry, (uncached, read, write) in zip(lines, split(estimate), strict=True):
        entry["usage"] |= {"input_tokens": uncached, "cache_read_input_tokens": read}
        entry["usage"]["cache_creation_input_tokens"] = write
    logged = bill(*lines)
    assert logged.table.replayed_usd.tolist() == pytest.approx(logged.table.cost_usd.tolist())
    assert misses(logged) == misses(estimate)


def test_a_log_that_defies_the_rules_is_called_unexplained():
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 2000, "output_tokens": 1}
    assert misses(bill(*(line(t, text("a", ttl="5m"), usage=usage) for t in range(2)))) == [
        "first",
        "unexplained",
    ]


def test_inflation_scales_the_bill_and_can_lift_a_prompt_over_the_minimum():
    lines = list(example.conversation())
    assert bill(*lines, token_inflation=1.35).total_usd == pytest.approx(
        1.35 * bill(*lines).total_usd, rel=1e-3
    )
    assert split(bill(line(0, text("a", 1000, "5m")), token_inflation=1.35)) == [[0, 0, 1350]]


def test_what_cannot_be_counted_is_named():
    nested = {"type": "tool_result", "content": [text("a"), IMAGE]}
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    served = {"input_tokens": 5, "output_tokens": 1, "inference_geo": "us"}
    table = bill(line(0, nested, tools=tools), line(1, IMAGE, usage=served)).table
    assert table.uncounted.tolist() == ["built-in tool, image, output", "the price of inference_geo=us"]
    assert table.input_tokens[0] == 100 and pd.isna(table.output_tokens[0])


def test_a_write_pays_off_at_the_second_call_or_for_an_hour_at_the_third():
    (prices,) = bill(line(0, text("a"))).prices.itertuples()
    assert (prices.pay_off_calls, prices.pay_off_1h_calls) == (2, 3)
    assert calls_to_pay_off(1, 1.9, 0.1) == 3 and calls_to_pay_off(1, 1, 1) is None


def test_prices_can_be_overridden_and_supplied():
    assert bill(line(0, text("a", 1000)), prices={SONNET: {"input": 10}}).total_usd == pytest.approx(0.01)
    own = bill(line(0, text("a", 1000), model="mine"), prices={"mine": {"input": 2, "output": 0}})
    assert own.total_usd == pytest.approx(0.002) and misses(own) == ["no_cache"]


def test_seconds_from_a_start_take_todays_prices_and_dates_their_own():
    def cost(time):
        usage = {"input_tokens": 300_000, "output_tokens": 0}
        return bill(line(time, text("a"), model="claude-opus-4-6", usage=usage)).total_usd

    assert (cost(5.0), cost("2026-02-10T00:00:00Z")) == (1.5, 3.0)  # its long-context rate ended in March


def test_lines_are_put_in_order_across_time_zones():
    block = text("a", 2000, "5m")
    times = ["2026-09-01T18:04:00+09:00", "2026-09-01 05:00:00", START + 120, "2026-09-01T09:30:00z"]
    lines = [{**line(0, block), "time": time} for time in times]
    result = bill(*lines, timezone="America/New_York")
    assert result.table.line.tolist() == [2, 3, 1, 4] and misses(result) == ["first", "", "", "expired"]
    with pytest.raises(tokattn.UserError, match=r"line 2 .* add timezone="):
        bill(*lines)


def test_a_repeated_block_is_tokenized_once():
    class Words:
        def encode(self, text):
            seen.append(text)
            return text.split()

    seen = []
    lines = [line(n, *(text(f"block {k}") for k in range(n + 1))) for n in range(20)]
    assert bill(*lines, tokenizer=Words()).table.input_tokens.tolist() == list(range(2, 42, 2))
    assert len(seen) == 20


def test_a_named_tokenizer_counts_special_tokens_as_text(monkeypatch, tmp_path):
    monkeypatch.setenv(
        "TIKTOKEN_CACHE_DIR", str(shutil.copytree(support.outside_data("tiktoken"), tmp_path / "t"))
    )
    blocks = [{"type": "text", "text": words} for words in ("Hello, world!", "<|endoftext|>")]
    assert tokattn.bill([line(0, *blocks)]).table.input_tokens[0] == 4 + 7


def counts(**usage):
    return line(0, text("a"), usage=usage)


@pytest.mark.parametrize(
    "bad, message",
    [
        ('{"time": 1, "request"', "not JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[1]", "must be an object"),
        ({"time": START, "request": {"messages": []}}, "no model"),
        (line(0), "no messages"),
        (line(0, messages="hello"), "must be a list"),
        (line(0, {"type": "text"}), "needs a type"),
        (line(0, {"type": "Text", "text": "a"}), "needs a type"),
        (line(0, text("a"), model="claude-imaginary"), "no known price"),
        (line(0, text("a"), model="claude-opus-5-6"), "min_tokens"),
        (line("yesterday", text("a")), "ISO 8601"),
        (line(None, text("a")), "ISO 8601"),
        (line(START * 1000.0, text("a")), "milliseconds"),
        (line(5.0, text("a")), "mixes dates with seconds"),
        (line(0, *(text(n, ttl="5m") for n in range(5))), "5 breakpoints"),
        (line(0, text("a", ttl="5m"), text("b", ttl="1h")), "order of TTLs"),
        (line(0, text("a", ttl="2h")), "choose from 5m, 1h"),
        (counts(input_tokens=-1), "usage.input_tokens"),
        (counts(input_tokens=1, cache_read_input_tokens="7"), "usage.cache_read_input_tokens"),
        (counts(total_tokens=7), "neither input_tokens"),
        (counts(prompt_tokens=5, prompt_tokens_details={"cached_tokens": 6}), "more cached"),
        (counts(prompt_tokens=5, cache_creation_input_tokens=3), "several APIs"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_line_is_named_by_its_number(tmp_path, bad, message):
    path = tmp_path / "trace.jsonl"
    path.write_text(
        f"{json.dumps(line(0, text('a')))}\n\n{bad if isinstance(bad, str) else json.dumps(bad)}\n"
    )
    with pytest.raises(tokattn.UserError, match=f"line 3 of .*{message}"):
        tokattn.bill(path, tokenizer="four_bytes")


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"prices": {"claude-haiku-4-5": {"input": 1}}}, "does not use"),
        ({"prices": {SONNET: {"inptu": 1}}}, "unknown price"),
        ({"prices": {SONNET: {"input": -1}}}, "0 or more"),
        ({"prices": {"input": 1}}, "go by model"),
        ({"token_inflation": 0}, "token_inflation"),
        ({"other_model": "nonesuch"}, "no known price"),
        ({"timezone": "Mars/Olympus"}, "unknown timezone"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(tokattn.UserError, match=message):
        bill(line(0, text("a")), **settings)


def test_files_as_windows_saves_them_and_files_past_the_limits(tmp_path, monkeypatch):
    lines, path = [line(t, text("¿Cómo? \ud83d", 2000, "5m")) for t in range(3)], tmp_path / "trace.jsonl"
    path.write_text("\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    assert split(tokattn.bill(path, tokenizer="four_bytes")) == split(bill(*lines))
    for limit, message in [("MAX_CALLS", "split it"), ("MAX_LINE_CHARACTERS", "line 1 .* characters")]:
        monkeypatch.setattr(trace, limit, 2)
        with pytest.raises(tokattn.UserError, match=message):
            tokattn.bill(path, tokenizer="four_bytes")


def by_the_book(requests):
    """Anthropic's rules for one TTL, written apart from the product: whole prefixes as keys, no hashes."""
    used = {}
    for now, names, marked in requests:
        marked = [end for end in sorted(marked) if 300 * end >= 1024]
        live = [
            n
            for end in marked
            for n in range(max(end - 19, 1), end + 1)
            if now - used.get(names[:n], -999) <= 300
        ]
        hit, last = max(live, default=0), max(marked, default=0)
        used |= {names[:end]: now for end in [hit, *marked]}
        yield [300 * (len(names) - last), 300 * hit, 300 * (last - hit)]


@given(st.randoms(use_true_random=True))
def test_random_conversations_follow_the_rules_in_any_order_of_lines(chance: random.Random):
    requests, now = [], 0
    for _ in range(10):
        now += chance.choice([1, 100, 250, 400])
        before = chance.choice(requests)[1] if requests else ""
        kept = before[: chance.choice([len(before), chance.randint(0, len(before))])]
        names = kept + "".join(chance.choices("ab", k=chance.choice([1, 4, 19, 20])))
        requests.append(
            (now, names, {len(names), *chance.choices(range(1, len(names) + 1), k=chance.randrange(4))})
        )
    lines = [
        line(now, *(text(name, 300, "5m" if end in marked else None) for end, name in enumerate(names, 1)))
        for now, names, marked in requests
    ]
    result = bill(*chance.sample(lines, len(lines)))
    assert split(result) == list(by_the_book(requests))
    assert (result.table.miss.notna() | (result.table.cache_read_tokens > 0)).all()
    assert result.what_ifs["better_breakpoints_usd"] <= result.what_ifs["no_cache_usd"] + 1e-12


def test_the_text_that_changed_is_shown_from_lines_in_any_order():
    def at(time, clock):
        return line(time, text("hello", 2000), {**text(f"It is {clock}."), "cache_control": {"ttl": "5m"}})

    result = bill(at(9, "09:01"), at(0, "09:00"))
    before, after, caret = result.difference(1).splitlines()
    assert before.startswith("line 2, messages[0].content[1]:") and after.startswith("line 1,")
    column = caret.index("^")
    assert (before[column - 4 : column + 1], after[column - 4 : column + 1]) == ("09:00", "09:01")
    with pytest.raises(tokattn.UserError, match="line 2 did not miss as"):
        result.difference(2)
    with pytest.raises(tokattn.UserError, match="no longer has line"):
        tokattn.bill(iter([at(0, "a"), at(1, "b")]), tokenizer="four_bytes").difference(2)

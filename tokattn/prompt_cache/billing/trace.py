"""Reads a trace, a line at a time, into calls that are small enough to sort in memory."""

import contextlib
import datetime
import hashlib
import itertools
import json
import zoneinfo
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokattn.errors import UserError
from tokattn.prompt_cache.billing import body, usage
from tokattn.prompt_cache.billing.blocks import Block, Blocks
from tokattn.prompt_cache.billing.models import Catalogue, Model, Tier, Tokens
from tokattn.tokens import text

MAX_LINE_CHARACTERS = 40_000_000  # the APIs take requests of up to 32 MB
MAX_CALLS = 1_000_000
UNIX_TIMES_S = (1e9, 1e10)  # 2001 to 2286. Smaller times count from a start of the trace's own
Source = str | Path | Iterable[Mapping[str, Any]]


@dataclass(slots=True, eq=False)
class Call:
    line: int
    time_s: float
    model: Model
    tier: Tier
    blocks: tuple[Block, ...]
    places: tuple[str, ...]  # where each block stands in the body
    marks: list[body.Mark]
    logged: Tokens | None
    output_tokens: int | None
    # Filled in by `history.link`.
    shared: list[tuple[float, "Call"]] = field(default_factory=list)
    reused: tuple[tuple[int, float], ...] = ()

    @property
    def date(self) -> datetime.datetime:
        """The moment whose prices apply: now, if the trace has no dates."""
        if self.time_s < UNIX_TIMES_S[0]:
            return datetime.datetime.now(datetime.UTC)
        return datetime.datetime.fromtimestamp(self.time_s, datetime.UTC)


class Clock:
    """Turns times into seconds, and refuses a mix that cannot be put in order."""

    def __init__(self, timezone: str | None) -> None:
        try:
            self._zone = zoneinfo.ZoneInfo(timezone) if timezone else None
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
            raise UserError(f"unknown timezone {timezone!r}: write it as UTC or Europe/Paris") from error
        self._kinds: set[str] = set()

    def seconds(self, time: Any) -> float:
        kind, seconds = self._read(time)
        self._kinds.add(kind)
        if len(self._kinds) == 1:
            return seconds
        if "elapsed" in self._kinds:
            raise UserError(f"time {time!r} mixes dates with seconds from a start: use one form throughout")
        raise UserError(f"time {time!r} mixes times with and without a zone: add timezone=UTC, or another")

    def _read(self, time: Any) -> tuple[str, float]:
        seconds = None
        with contextlib.suppress(ValueError):
            seconds = float(str(time))
        if seconds is not None:
            if not 0 <= seconds < UNIX_TIMES_S[1]:
                raise UserError(f"time {time!r:.40} is not 0 to 10^10 seconds: divide milliseconds by 1,000")
            return "elapsed" if seconds < UNIX_TIMES_S[0] else "zoned", seconds
        try:
            moment = datetime.datetime.fromisoformat(str(time).strip().upper())
        except ValueError as error:
            raise UserError(
                f"time {time!r:.40} is neither seconds nor ISO 8601: write it as 2026-09-01T14:30:00Z"
            ) from error
        zone = moment.tzinfo or self._zone
        return "zoned" if zone else "local", moment.replace(tzinfo=zone or datetime.UTC).timestamp()


def _lines(source: Source) -> Iterator[str]:
    if not isinstance(source, str | Path):
        yield from (json.dumps(entry, default=str) for entry in source)
        return
    with text.opened(source) as file:
        yield from iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")


def _entry(line: str) -> body.Json:
    if len(line) > MAX_LINE_CHARACTERS:
        raise UserError(f"over {MAX_LINE_CHARACTERS:,} characters: put one request on each line")
    try:
        entry = json.loads(line)
    except ValueError as error:
        cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"not JSON ({cause}): put one whole object on each line") from error
    match entry:
        case {"time": _, "request": {"model": str()}}:
            return entry
        case {"time": _, "request": dict()}:
            raise UserError("request has no model: log the whole body")
    raise UserError('a line must be an object like {"time": ..., "request": {...}}, with "usage" if known')


def entries_at(source: Source, numbers: set[int]) -> dict[int, body.Json]:
    lines = itertools.islice(enumerate(_lines(source), 1), max(numbers))
    found = {number: _entry(line) for number, line in lines if number in numbers}
    if missing := numbers - found.keys():
        raise UserError(f"the trace no longer has line {min(missing)}: bill a file or a list, and keep it")
    return found


def read(source: Source, catalogue: Catalogue, blocks: Blocks, clock: Clock) -> tuple[list[Call], str]:
    """The calls in order of time, ties in the order of their lines; and a digest of what was read."""

    def call(number: int, entry: body.Json) -> Call:
        request, time_s = entry["request"], clock.seconds(entry["time"])
        model = catalogue.find(request["model"])
        parts = body.parts(request, model)
        marks = body.marks(request, parts, model)
        logged, output = usage.read_usage(entry.get("usage"), marks)
        kept = tuple(blocks.of(part, counted=logged is None) for part in parts)
        tier = usage.tier(request, entry.get("usage") or {})
        return Call(number, time_s, model, tier, kept, tuple(p.where for p in parts), marks, logged, output)

    calls, contents = [], hashlib.sha256()
    name = source if isinstance(source, str | Path) else "the trace"
    for number, line in enumerate(_lines(source), 1):
        contents.update(line.encode())
        if line.isspace():
            continue
        try:
            calls.append(call(number, _entry(line)))
        except (UserError, RecursionError) as error:
            problem = error if isinstance(error, UserError) else "nested too deeply to be a request"
            raise UserError(f"line {number} of {name}: {problem}") from error
        if len(calls) > MAX_CALLS:
            raise UserError(f"{name} has over {MAX_CALLS:,} requests: split it by day")
    if not calls:
        raise UserError(f"{name} holds no requests: put one on each line")
    return sorted(calls, key=lambda call: call.time_s), contents.hexdigest()

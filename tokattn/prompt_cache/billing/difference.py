"""Shows what changed between two requests. The bill keeps no text, so the trace is read again."""

import itertools
import json
import operator

from tokattn.errors import UserError
from tokattn.prompt_cache.billing import body, trace
from tokattn.prompt_cache.billing.models import Catalogue

AROUND = 50  # characters on each side of the first that differs


def difference(source: trace.Source, catalogue: Catalogue, earlier: int, later: int) -> str:
    entries = trace.entries_at(source, {earlier, later})
    requests = [entries[line]["request"] for line in (earlier, later)]
    laid_out = [body.parts(request, catalogue.find(request["model"])) for request in requests]
    for parts in zip(*laid_out, strict=False):
        texts = [json.dumps([part.role, body.canonical(part.content)], ensure_ascii=False) for part in parts]
        if texts[0] != texts[1]:
            at = sum(itertools.takewhile(bool, map(operator.eq, *texts)))
            heads = [f"line {n}, {part.where}:" for n, part in zip((earlier, later), parts, strict=True)]
            width, start = max(map(len, heads)) + 1, max(at - AROUND, 0)
            shown = [
                head.ljust(width) + text[start : at + AROUND] for head, text in zip(heads, texts, strict=True)
            ]
            return "\n".join([*shown, " " * (width + at - start) + "^"])
    raise UserError(f"lines {earlier} and {later} no longer differ: bill the trace again")

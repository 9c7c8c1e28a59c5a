"""Whether a trained model can repeat a number planted in filler. The texts here are model-written."""

import numpy as np

from tokattn.errors import Unsupported
from tokattn.model.generation import generate
from tokattn.model.transformer import Transformer
from tokattn.tokens.tokenizer import Tokenizer

OPENING = "These are the notes of a day on the farm.\n"
FILLER = (
    " The hens were let out early.",
    " Rain came over the hill before noon.",
    " A cart went by on the lower road.",
    " The dog slept beside the stove.",
    " Someone had left the barn door open.",
    " The apples are nearly ready.",
    " Supper was bread and soup.",
)
FACT = " The code for the gate is {code}. Remember it."
QUESTION = "\nWhat is the code for the gate? The code for the gate is"
ANSWER_TOKENS = 7  # a space and five digits, however they are split


def prompt(
    tokenizer: Tokenizer, random: np.random.Generator, length: int, depth: float
) -> tuple[list[int], str, int]:
    """Exactly `length` tokens, the code in them, and how many of them lie from the code on."""
    code = str(random.integers(10_000, 100_000))
    opening, fact, question = map(tokenizer.encode, (OPENING, FACT.format(code=code), QUESTION))
    room = length - len(opening) - len(fact) - len(question)
    if room < 0:
        raise Unsupported(f"a planted fact needs a context of at least {length - room + ANSWER_TOKENS - 1}")

    def filler(count: int) -> list[int]:
        # The start is cut, not the end, so that what follows comes after a full stop.
        ids = tokenizer.encode("".join(random.choice(FILLER, count)))
        return ids[len(ids) - count :]

    before = round(depth * room)
    ids = opening + filler(before) + fact + filler(room - before) + question
    lead_in = tokenizer.encode(FACT.partition(" {")[0])
    return ids, code, length - len(opening) - before - len(lead_in)


def recall(
    model: Transformer, tokenizer: Tokenizer, context: int, depth: float, trials: int, seed: int
) -> dict[str, float]:
    """Prompt and answer together fill the context."""
    random = np.random.default_rng(seed)
    cases = [prompt(tokenizer, random, context - ANSWER_TOKENS + 1, depth) for _ in range(trials)]
    hits = []
    for ids, code, _ in cases:
        answer = generate(model, [ids], ANSWER_TOKENS, stop_tokens=[])[0]
        hits.append(tokenizer.decode(answer.tolist()).strip().startswith(code))
    return {"recall_share": float(np.mean(hits)), "trials": trials, "distance_tokens": cases[0][2]}

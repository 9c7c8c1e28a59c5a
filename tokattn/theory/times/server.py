"""A server that always has `concurrency` requests, and prefills new ones between the others' tokens."""

from typing import Any, NamedTuple

import numpy as np

from tokattn.theory import costs
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware
from tokattn.theory.node import Node
from tokattn.theory.times import passes
from tokattn.theory.times.constants import Engine, Scheduler
from tokattn.theory.times.passes import Pass, Totals


class Load(NamedTuple):
    prompt_tokens: Any
    new_tokens: Any
    concurrency: Any


class Steps(NamedTuple):
    """The passes that a request goes through. A fit stacks those of many loads."""

    running: Any  # the requests whose caches there is room for; the rest wait
    prefill: Totals  # of one prompt
    decode: Totals  # of those that run, half way through their answers


class Served(NamedTuple):
    per_output_token_s: Any
    first_token_s: Any
    output_tokens_per_s: Any  # of all requests together
    queue_s: Any  # the part of `first_token_s` that is spent waiting for memory


def middle(load: Load) -> int:
    """A request's length, on average over its answer."""
    return load.prompt_tokens + (load.new_tokens + 1) // 2


def largest_concurrency(config: ModelConfig, hardware: Hardware, node: Node, load: Load) -> int:
    """The requests whose caches, at their longest, fit beside the weights."""
    held = costs.weight_bytes(config, node)
    each = costs.kv_bytes(config, load.prompt_tokens + load.new_tokens, node=node)
    if held is None or each is None:
        raise passes.Undeclared
    room = hardware.timing.scheduler.memory_share * hardware.memory_bytes - held
    # A model that only just fits is given all the memory for one request.
    return max(int(room // max(each, 1)), int(held + each <= hardware.memory_bytes))


def steps(config: ModelConfig, hardware: Hardware, node: Node, load: Load) -> Steps:
    """If not even one request fits, it supposes that there is room for all."""
    running = min(load.concurrency, largest_concurrency(config, hardware, node, load) or load.concurrency)
    return Steps(
        running,
        passes.totals(config, hardware, node, Pass(0, load.prompt_tokens, 1)),
        passes.totals(config, hardware, node, Pass(middle(load) - 1, middle(load), running)),
    )


def served(load: Load, steps: Steps, engine: Engine, scheduler: Scheduler) -> Served:
    prefill_s, decode_s = (one.parts_s(engine).sum(-1) for one in (steps.prefill, steps.decode))
    others_s = (steps.running - 1) * prefill_s
    # While a request is answered, each of the others ends once, and a new prompt takes its place.
    per_token_s = decode_s + scheduler.stall_share * others_s / load.new_tokens
    # Each prompt takes its time on the devices, however the waiting is shared out.
    answer_s = steps.running * prefill_s + (load.new_tokens - 1) * decode_s
    # A step is never longer than one prefill and a token, however short the answers.
    step_s = np.minimum(per_token_s, decode_s + prefill_s)
    waiting_s = scheduler.first_steps * step_s * (1 - 1 / steps.running) + scheduler.crowding * others_s
    waiting_s = np.clip(waiting_s, others_s / load.new_tokens, answer_s - prefill_s)
    admitted_s = prefill_s + waiting_s
    # By Little's law, those that do not fit wait for their share of an answer.
    queue_s = (load.concurrency / steps.running - 1) * answer_s
    return Served(per_token_s, admitted_s + queue_s, steps.running * load.new_tokens / answer_s, queue_s)

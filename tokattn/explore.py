"""`python -m tokattn.explore`: tokens, vectors and costs, live in a browser on this machine."""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tokattn import configs
from tokattn.embeddings import vectors, views
from tokattn.errors import UserError, first_line
from tokattn.model.estimating import estimate
from tokattn.model.source import find, presets
from tokattn.theory.config import ITEM_BYTES, POSITIONS
from tokattn.theory.formats import FORMATS
from tokattn.tokens import given
from tokattn.tokens.languages import DEFAULT_TOKENIZERS
from tokattn.tokens.tokenizer import GPT2, Tokenizer, built_in, load_tokenizer
from tokattn.units import human

ESTIMATE = {
    "serves": "this device can serve it",
    "serving_bytes": "memory to serve it, prefilling in chunks",
    "device_memory_bytes": "device memory",
    "longest_served_context_tokens": "longest context that it can serve",
    "largest_served_batch": "largest batch that it can serve",
    "params": "parameters",
    "active_params": "active parameters",
    "weights_bytes": "weights",
    "kv_bytes": "KV cache",
    "peak_bytes": "memory to prefill in one pass",
    "fits": "one pass fits",
    "prefill_flops": "prefill work",
    "prefill_predicted_s": "prefill, predicted",
    "prefill_roofline_s": "prefill, at least",
    "prefill_bound": "prefill is bound by",
    "decode_per_token_predicted_s": "a decode step, predicted",
    "decode_per_token_roofline_s": "a decode step, at least",
    "decode_bound": "decode is bound by",
    "model_limit_tokens": "the model's own limit",
    "past_model_limit": "past that limit",
}


def shows_errors(view: Callable[..., str]) -> Callable[..., str]:
    """Bad input is answered where the result would have been."""

    @functools.wraps(view)
    def guarded(*arguments: Any) -> str:
        try:
            return view(*arguments)
        except UserError as error:
            return views.facts({}, [str(error)])

    return guarded


@functools.lru_cache(maxsize=16)
def _loaded(name: str) -> Tokenizer | str:
    """Or why it cannot be had. That is kept too, or each keystroke would wait for the same download."""
    try:
        return load_tokenizer(name)
    except UserError as error:
        return str(error)


@shows_errors
def tokenizer_view(text: str, name: str) -> str:
    if isinstance(tokenizer := _loaded(name), str):
        raise UserError(tokenizer)
    ids = vectors.token_ids(tokenizer, text)
    rows = vectors.token_rows([tokenizer.token_bytes(token) for token in ids], ids)
    return views.tokens(f"{name}: {len(ids):,} token{'s' * (len(ids) > 1)}", rows)


def tokenizers_view(text: str, names: Sequence[str]) -> str:
    return "".join(tokenizer_view(text, name) for name in names) if text else ""


@shows_errors
def estimate_view(model: str, context: int, batch: int, hardware: str, weights: str) -> str:
    found = estimate(
        model or "",
        context=context,
        batch=batch,
        hardware=hardware,
        dtype=weights if weights in ITEM_BYTES else None,
        weight_format=weights if weights in FORMATS else None,
    )
    rows = {label: human(name, getattr(found, name)) for name, label in ESTIMATE.items()}
    subject = (
        f"{found.model} in {found.weight_format} on one {found.hardware}, with its cache in "
        f"{found.cache_dtype}, by formula. Nothing was measured."
    )
    return views.facts(rows, [subject, *found.notes])


def build(model: str = GPT2, tokenizer: str | None = None) -> Any:
    """The Gradio app, not yet served. The vectors are `model`'s."""
    if not importlib.util.find_spec("gradio"):
        raise UserError("the explorer needs Gradio: pip install 'tokattn[explore]'")
    import gradio as gr

    source = find(model)
    reader, native = vectors.tokenizer_for(source, tokenizer), vectors.first_layer(source)
    own, weights = native.config.position, "trained" if source.location else "random"

    @shows_errors
    def vectors_view(text: str, position: str) -> str:
        rows = vectors.embed(vectors.with_position(native, position), reader, text).rows()
        title = f"Click a token for its vectors in {native.config.name} ({weights} weights)"
        return views.tokens(title, rows, f"{views.scheme_note(position, own)} {views.KEY}")

    with gr.Blocks(title="tokattn", analytics_enabled=False) as app:

        def live(view: Callable[..., str], name: str, *inputs: Any) -> None:
            events = [app.load, *(component.change for component in inputs)]
            output = gr.HTML(elem_id=name, apply_default_css=False)
            gr.on(events, view, list(inputs), output, trigger_mode="always_last", show_progress="hidden")

        with gr.Tab("Tokens"):
            text = gr.Textbox(given.EXAMPLE, label="Text", max_lines=8)
            with gr.Row():
                names = gr.Dropdown(
                    built_in(),
                    value=list(DEFAULT_TOKENIZERS),
                    multiselect=True,
                    allow_custom_value=True,
                    label="Tokenizers",
                    info="Or type a hub id or the path of a tokenizer.json",
                )
                schemes = [scheme for scheme in POSITIONS if scheme != "learned" or scheme == own]
                position = gr.Radio(schemes, value=own, label="Position scheme")
            live(vectors_view, "vectors", text, position)
            live(tokenizers_view, "tokenizers", text, names)
        with gr.Tab("Estimate"):
            with gr.Row():
                asked = [
                    gr.Dropdown(
                        presets(),
                        value="llama-3.1-8b",
                        allow_custom_value=True,
                        label="Model",
                        info="Or a hub id or config.json",
                    ),
                    gr.Number(8192, precision=0, label="Context"),
                    gr.Number(1, precision=0, label="Batch"),
                    gr.Dropdown(list(configs.options("hardware")), value="h100", label="Hardware"),
                    gr.Dropdown(["as stored", *ITEM_BYTES, *FORMATS], label="Weights"),
                ]
            live(estimate_view, "estimate", *asked)
    return app


def launch(model: str = GPT2, tokenizer: str | None = None, port: int | None = None) -> Any:
    """Serves the explorer on loopback and returns the app, which `.close()` stops. A notebook shows it."""
    if port is not None and not 0 < port < 2**16:
        raise UserError(f"port={port} must be from 1 to 65535")
    app = build(model, tokenizer)
    try:
        # All stated, since Gradio's defaults follow the environment: on Colab it would open a public link.
        app.launch(
            server_name="127.0.0.1",
            server_port=port,
            share=False,
            ssr_mode=False,
            mcp_server=False,
            run_history=False,
            enable_monitoring=False,
            footer_links=[],
            prevent_thread_lock=True,
            quiet=True,
            height=800,
        )
    except OSError as error:
        raise UserError(
            f"cannot serve the explorer ({first_line(error):.60}): choose another port"
        ) from error
    return app


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tokattn.explore", description=__doc__)
    parser.add_argument("--model", default=GPT2, help="whose vectors to show: a hub id, folder or preset")
    parser.add_argument("--tokenizer", help="for those vectors; default: the model's own")
    parser.add_argument("--port", type=int, help="default: the first free one from 7860")
    try:
        app = launch(**vars(parser.parse_args()))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"Open {app.local_url} and press Ctrl-C here to stop.", flush=True)
    app.block_thread()
    return 0


if __name__ == "__main__":
    sys.exit(main())

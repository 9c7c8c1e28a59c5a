"""Orbax checkpoints: a folder for the latest step, holding named arrays and the history so far."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from tokattn.errors import UserError, first_line
from tokattn.model import trained_config
from tokattn.model.transformer import Transformer, abstract_model
from tokattn.theory.config import ModelConfig

STEP = re.compile(r"\d+(\.orbax-checkpoint-tmp.*)?")  # whole, or half written


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-").removesuffix("-value")


def save(folder: Path, step: int, state: PyTree, history: list[dict[str, Any]]) -> None:
    """Writes this step whole, and only then removes the ones before. If it fails, those stay."""
    arrays = {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(state)}
    arrays["history"] = np.frombuffer(json.dumps(history).encode(), np.uint8)
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder.absolute() / str(step), arrays)
    except (OSError, ValueError) as error:  # a full disk is RESOURCE_EXHAUSTED, like a full device
        cause = re.search(r"No space left on device|Disk quota exceeded|File too large", str(error))
        raise UserError(
            f"the checkpoint of step {step} could not be written "
            f"({cause[0] if cause else first_line(error)[:200]}): make room on the disk"
        ) from error
    finally:
        for path in {*folder.glob("[0-9]*")} - {trained_config.latest(folder)}:
            if STEP.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)


def restore(step_folder: Path, like: PyTree) -> tuple[PyTree, list[dict[str, Any]]]:
    """The arrays that `like` has, in its dtypes, and the history."""
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            arrays = checkpointer.restore(step_folder.absolute())
    except Exception as error:  # Orbax raises a bare Exception for a file that is cut short
        raise UserError(
            f"the checkpoint {step_folder} is damaged ({first_line(error):.120}): "
            "copy it again, or train into a new folder"
        ) from error
    wanted = {_name(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(like)}
    held = {
        name: array.shape for name, array in arrays.items() if name in wanted or name.startswith("weights-")
    }
    if differing := [name for name in wanted | held if wanted.get(name) != held.get(name)]:
        raise UserError(
            f"the checkpoint {step_folder} does not fit this model or attention, at {differing[0]}"
        )
    state = jax.tree.map_with_path(lambda path, leaf: jax.numpy.array(arrays[_name(path)], leaf.dtype), like)
    return state, json.loads(arrays["history"].tobytes())


def load_model(config: ModelConfig, step_folder: Path) -> Transformer:
    return restore(step_folder, {"weights": abstract_model(config)})[0]["weights"]

"""Turns what users type into overrides that Hydra's grammar accepts, and its errors into one line."""

import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from tokattn import configs
from tokattn.errors import UserError, first_line

LITERAL_KEYS = ("text",)  # taken as typed, commas, quotes and ${...} included
OPEN_GROUPS = (
    "model.",
    "attention.",
    "attention_settings.",
)  # tokattn checks their keys itself, so they need no +


def quoted(value: str) -> str:
    return QuotedString(value, Quote.single).with_quotes()


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True


def normalise(override: str) -> str:
    key, equals, value = override.partition("=")
    if not equals or key.startswith(("-", "~")):
        return override
    if key.startswith(OPEN_GROUPS):
        key = f"++{key}"
    elif key == "experiment":
        key = "+experiment"
    if key.lstrip("+") in LITERAL_KEYS:
        if value == "???":  # OmegaConf's missing value, which has no escape; `given.typed` takes these off
            value = '"???"'
        # Before ${, OmegaConf reads backslashes in pairs.
        return f"{key}=" + quoted(re.sub(r"(\\*)\$\{", r"\1\1\\${", value))
    if _parses(f"{key}={value}"):
        return f"{key}={value}"
    if value.startswith("[") and value.endswith("]"):
        return f"{key}=[{','.join(quoted(item.strip()) for item in value[1:-1].split(','))}]"
    return f"{key}={quoted(value)}"


def keys(overrides: Sequence[str]) -> frozenset[str]:
    return frozenset(override.partition("=")[0].lstrip("+~") for override in overrides)


def explain(error: Exception) -> UserError:
    text = " ".join(str(error).split())
    if missing := re.search(r"Could not find '(model|attention|experiment|hardware)/(.*?)'", text):
        group, name = missing.groups()
        hint = "; for a hub id, folder or file write model=hub model.source=..." if group == "model" else ""
        return UserError(f"unknown {group} {name!r}: choose from {', '.join(configs.options(group))}{hint}")
    if "@experiment." in text:
        return UserError("an experiment's YAML must start with `# @package _global_`, with no BOM before it")
    if unknown := re.search(r"Could not override '(.*?)'", text):
        return UserError(
            f"{unknown[1]} is not a setting of this experiment: add --help to see those that are"
        )
    if ambiguous := re.search(r"Ambiguous value for argument '(.*?)'", text):
        return UserError(f"{ambiguous[1]} has several values: write a list as [a,b], or add -m to run each")
    return UserError(text if len(text) < 400 else first_line(error))

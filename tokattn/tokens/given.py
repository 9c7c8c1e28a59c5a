"""The text that a user typed after `text=`."""

import re

from tokattn.errors import UserError

EXAMPLE = "The dog bites the man, ¿no? 猫"  # model-written
UNQUOTED = "The quotes around the text were left out. To keep them, put the other kind around them."


def typed(text: str) -> str:
    """Hydra's users write 'text="a, b"', and Python's `['text="a"']`: one pair around it all is not text."""
    if quoted := re.fullmatch(r"""(?s)(["'])((?:\\\1|(?!\1).)*)\1""", text):
        text = quoted[2].replace(f"\\{quoted[1]}", quoted[1])
    return checked(text)


def checked(text: str) -> str:
    if not text:
        raise UserError("the text is empty: write a sentence")
    if re.search("[\ud800-\udfff]", text):
        raise UserError("the text holds bytes that are not UTF-8: set the terminal to UTF-8")
    return text


def remarks(text: str | None) -> list[str]:
    return [UNQUOTED] if text and typed(text) not in (text, "???") else []  # overrides.py quotes that one

"""Answers as words, and users' text kept as text."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fmx.runtime.classifier import Prediction


def headline(answer: "Prediction") -> str:
    """Return the answer in a few words."""
    text = f"{answer.label} {answer.confidence:.1%}" if answer.tags is None else ", ".join(answer.tags) or "no tag"
    return f"unknown; nearest {text}" if answer.unknown else text


def spreadsheet_safe(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@")) else text

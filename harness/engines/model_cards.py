"""Match a recipe's model with an entry of a server's /v1/models."""

import difflib
import re
from pathlib import PurePosixPath
from typing import Any

from harness.errors import EngineError

ModelCard = dict[str, Any]
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_MAX_LISTED_IDS = 10


def select_model_card(model: str, cards: list[ModelCard], server_label: str) -> ModelCard:
    if not cards:
        return {"id": model}
    if exact_matches := [card for card in cards if card["id"] == model]:
        return exact_matches[0]
    matches = [card for card in cards if matches_model(card, model)]
    # A gateway prefixes a provider to the id, and may list the same name for several publishers.
    matches = [card for card in matches if _has_suffix(card, model)] or matches
    if len({_get_names(card)[-1] for card in matches}) > 1:
        raise EngineError(
            f"{server_label} serves several models that match {model}: "
            f"{_format_ids(matches, model)}. Name one of them with --model."
        )
    if matches:
        return matches[0]
    # An alias can name any model, but two different hub ids are two models.
    is_other_model = _HUB_ID.fullmatch(model) and any(map(_HUB_ID.fullmatch, _get_names(cards[0])))
    if len(cards) == 1 and not is_other_model:
        return cards[0]
    names = _format_ids(cards, model)
    raise EngineError(f"{server_label} serves {names}, not {model}. Name one of them with --model.")


def matches_model(card: ModelCard, model: str) -> bool:
    """Compare the last path components, so that a directory can match a hub id."""
    base_name = PurePosixPath(model).name.lower()
    return any(PurePosixPath(name).name.lower() == base_name for name in _get_names(card))


def _has_suffix(card: ModelCard, model: str) -> bool:
    return any(f"/{name}".lower().endswith(f"/{model}".lower()) for name in _get_names(card))


def _format_ids(cards: list[ModelCard], model: str) -> str:
    """List only the ids most similar to `model` if there are many."""
    ids = [card["id"] for card in cards]
    if len(ids) <= _MAX_LISTED_IDS:
        return ", ".join(ids)
    closest_ids = difflib.get_close_matches(model, ids, _MAX_LISTED_IDS, cutoff=0)
    return f"{', '.join(closest_ids)} and {len(ids) - _MAX_LISTED_IDS:,} more"


def _get_names(card: ModelCard) -> list[str]:
    return [name for name in (card["id"], card.get("root")) if isinstance(name, str)]

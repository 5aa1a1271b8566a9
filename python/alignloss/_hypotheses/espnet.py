"""Puts our search behind the methods of ESPnet's `CTCPrefixScorer`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _known_code, _report
from .._patches import Patches
from ..torch._patch.announce import announce
from .espnet_defaults import make_exact_the_default
from .espnet_search import Pick, Scored, Search

_Method = Callable[..., Any]
_NAME = "ESPnet's CTC prefix scorer"
# From 202402 to 202611.
_KNOWN_SCORERS = ("9c52ec24", "e6d2b647", "4e95f438")
_KNOWN_RECURSIONS = ("3de28102", "e09312bc", "694d5cdf", "52380ebc", "8b62290d")
_STARTS = ("init_state", "batch_init_state")
_METHODS = (
    *_STARTS,
    *("score_partial", "batch_score_partial", "select_state", "batch_select_state"),
    *("extend_prob", "extend_state"),
)


def serve_prefix_scores(patches: Patches, version: str | None) -> None:
    """A scorer that we do not know is left alone, and that costs the losses nothing."""
    own = Patches()
    patches.on_undo(own.undo)
    with own.serving("The CTC prefix scorer of ESPnet", version):
        nets = (
            "espnet2.legacy.nets" if importlib.util.find_spec("espnet2.legacy") else "espnet.nets"
        )
        module = importlib.import_module(f"{nets}.scorers.ctc")
        scorer, recursion = module.CTCPrefixScorer, module.CTCPrefixScoreTH
        _known_code.expect(inspect.getfile(scorer), ["CTCPrefixScorer"], _KNOWN_SCORERS)
        _known_code.expect(
            inspect.getfile(recursion), ["CTCPrefixScoreTH", "CTCPrefixScore"], _KNOWN_RECURSIONS
        )
        for name in _STARTS:
            own.wrap(scorer, name, functools.partial(_starting_ours, scorer, recursion))
        own.wrap(scorer, "select_state", _selecting)
        own.wrap(scorer, "score_partial", functools.partial(_if_ours, _score_one))
        own.wrap(scorer, "batch_score_partial", functools.partial(_if_ours, _score_batch))
        own.wrap(scorer, "extend_state", functools.partial(_if_ours, _extend_state))
        if "window_margin" in inspect.signature(scorer).parameters:
            make_exact_the_default(own)


def _starting_ours(stock_class: type, recursion: type, stock: _Method) -> _Method:
    is_batched = stock.__name__ == "batch_init_state"

    def start(scorer: Any, x: Tensor, xs_lengths: Tensor | None = None) -> Any:
        given = {} if xs_lengths is None else {"xs_lengths": xs_lengths}
        kind = type(scorer)
        if any(getattr(kind, y, None) is not getattr(stock_class, y, None) for y in _METHODS):
            _report.say(f"{_NAME} is left as it is in {kind.__name__}, which changes its methods.")
            return stock(scorer, x, **given)
        logs = scorer.ctc.log_softmax(x[None] if x.dim() == 2 else x)
        if is_batched and logs.requires_grad:
            _report.say(
                f"{_NAME} is left as it is, since ours has no gradient. "
                "Decode under torch.no_grad()."
            )
            return stock(scorer, x, **given)
        lengths = [logs.shape[1]] * len(logs) if xs_lengths is None else xs_lengths
        margin = getattr(scorer, "window_margin", 0) if is_batched else 0
        scorer.impl = Search(
            logs, lengths, scorer.eos, margin, getattr(recursion, "WINDOW_LABELS", 0)
        )
        detail = f"It keeps the window's margin of {margin}." if margin > 0 else "It is exact."
        announce(_NAME, logs, detail)
        return None

    return functools.wraps(stock)(start)  # ESPnet reads the signature, to pass xs_lengths or not.


def _if_ours(ours: _Method, stock: _Method) -> _Method:
    @functools.wraps(stock)
    def method(scorer: Any, *arguments: Any, **keywords: Any) -> Any:
        is_ours = isinstance(getattr(scorer, "impl", None), Search)
        return (ours if is_ours else stock)(scorer, *arguments, **keywords)

    return method


def _selecting(stock: _Method) -> _Method:
    @functools.wraps(stock)
    def select_state(scorer: Any, state: Any, i: Any, new_id: Any = None) -> Any:
        if not isinstance(state, Scored):
            return stock(scorer, state, i, new_id)
        if new_id is None and state.step.candidates is not None:  # One hypothesis's candidate.
            i, new_id = 0, state.step.candidates[0, int(i)]
        return Pick(state, int(i), state.centres, int(new_id))

    return select_state


def _score_one(scorer: Any, y: Tensor, ids: Tensor, state: Pick | None, x: Tensor) -> Any:
    ids = torch.as_tensor(ids)
    changes, scored = scorer.impl.score(y[None], [state], ids[None])
    return changes[0, ids].to(x.device, x.dtype), scored


def _score_batch(scorer: Any, y: Tensor, ids: Tensor | None, state: Any, x: Tensor) -> Any:
    return scorer.impl.score(y, state, ids)


def _extend_state(scorer: Any, state: Any) -> Any:
    return scorer.impl.extend_states(state)

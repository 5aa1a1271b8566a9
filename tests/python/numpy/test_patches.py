"""What every toolkit's `install` does with a version that we do not know."""

import importlib
import types

import pytest

from alignloss import _known_code
from alignloss._patches import Patches

LOSS = """
def loss(x, frames):
    if not frames:
        raise ValueError("no frames")
    return x / frames
"""
DIGEST = "92fb301c"


@pytest.mark.parametrize(
    ("old", "new", "is_known"),
    [
        ("frames):", 'frames: int,\n) -> float:\n    """Divides."""  # Why.', True),
        ('"no frames"', 'f"{frames} frames"', True),
        ("def loss", "def other():\n    pass\ndef loss", True),
        ("x / frames", "x", False),
        ("x / frames", "frames / x", False),
        ("x, frames", "x, frames, scale=1", False),
        ("def loss", "def renamed", False),
        ("    return", "        return", False),
    ],
)
def test_code_is_known_by_what_it_does(tmp_path, old, new, is_known):
    (tmp_path / "loss.py").write_text(LOSS.replace(old, new))
    assert (_known_code.digest(tmp_path / "loss.py", ["loss"]) == DIGEST) == is_known


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda: importlib.import_module("alignloss.moved"), "alignloss.moved"),
        (lambda: Patches().wrap(types, "renamed", id), "renamed"),
        (lambda: {}["ForCTC"], "ForCTC"),
        (lambda: _known_code.expect(__file__, ["loss"], [DIGEST]), "loss in .* is new to us"),
        (lambda: _known_code.expect("absent.py", ["loss"], [DIGEST]), "cannot be read"),
    ],
)
def test_an_unknown_toolkit_is_left_alone_with_one_warning(step, reason):
    toolkit, patches = types.SimpleNamespace(loss="stock"), Patches()
    message = f"Kit 9.0 is left as it is.*{reason}"
    with pytest.warns(UserWarning, match=message) as said, patches.serving("Kit", "9.0"):
        patches.wrap(toolkit, "loss", str.upper)
        assert toolkit.loss == "STOCK"
        step()
    assert (len(said), toolkit.loss, bool(patches)) == (1, "stock", False)

"""When each word of a transcript is spoken in a recording: `alignloss align`, from Python."""

from ._speech.aligner import Aligner, align_scores
from ._speech.result import Gap, Line, Result, Word

__all__ = ["Aligner", "Gap", "Line", "Result", "Word", "align_scores"]

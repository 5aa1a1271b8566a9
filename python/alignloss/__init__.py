"""Fast, exact CTC and transducer losses. The drop-ins for each framework are submodules."""

from . import _binding, reference
from ._align import Alignment, Span, TransducerAlignment
from ._hypotheses.scorer import CTCPrefixScorer
from ._numpy.align import ctc_align, ctc_posteriors, rnnt_align
from ._numpy.decode import ctc_greedy_decode
from ._numpy.diagnose import ctc_diagnose
from ._numpy.lattice import lattice_align, lattice_loss
from ._numpy.losses import (
    ctc_loss,
    ctc_loss_and_grad,
    rnnt_loss,
    rnnt_loss_and_grad,
    tdt_loss,
    tdt_loss_and_grad,
)
from ._numpy.monotonic import maximum_path

__all__ = [
    "Alignment",
    "CTCPrefixScorer",
    "Span",
    "TransducerAlignment",
    "ctc_align",
    "ctc_diagnose",
    "ctc_greedy_decode",
    "ctc_loss",
    "ctc_loss_and_grad",
    "ctc_posteriors",
    "get_num_threads",
    "lattice_align",
    "lattice_loss",
    "maximum_path",
    "reference",
    "rnnt_align",
    "rnnt_loss",
    "rnnt_loss_and_grad",
    "set_num_threads",
    "tdt_loss",
    "tdt_loss_and_grad",
]
__version__ = _binding.version()


def set_num_threads(n: int) -> None:
    """Sets the most threads that a call may use. Results never depend on it.

    PyTorch's losses follow `torch.set_num_threads` instead.

    Examples:
        >>> import alignloss
        >>> before = alignloss.get_num_threads()
        >>> alignloss.set_num_threads(1)
        >>> alignloss.get_num_threads()
        1
        >>> alignloss.set_num_threads(before)
    """
    _binding.set_num_threads(n)


def get_num_threads() -> int:
    """The most threads that a call may use.

    At first it is `OMP_NUM_THREADS` if that is set, and otherwise the cores open to this process.

    Examples:
        >>> import alignloss
        >>> alignloss.get_num_threads() >= 1
        True
    """
    return _binding.get_num_threads()

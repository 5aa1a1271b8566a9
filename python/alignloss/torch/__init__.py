"""Drop-ins for PyTorch's and torchaudio's losses, the fused losses, and the best paths."""

from .. import _frameworks

with _frameworks.required("torch"):
    from ._align import TokenSpan, forced_align, merge_tokens, rnnt_align
    from ._ctc import CTCLoss, ctc_backend, ctc_loss
    from ._fused.chunked.loss import joint_rnnt_loss
    from ._fused.ctc import linear_ctc_loss
    from ._fused.deferred.fuse import fuse, fuse_status, unfuse
    from ._fused.transducer.loss import linear_rnnt_loss
    from ._lattice import lattice_align, lattice_loss
    from ._monotonic import maximum_path
    from ._patch.install import install, uninstall
    from ._prefix import CTCPrefixScorer
    from ._rnnt import RNNTLoss, rnnt_loss
    from ._tdt import TDTLoss, tdt_loss

__all__ = [
    "CTCLoss",
    "CTCPrefixScorer",
    "RNNTLoss",
    "TDTLoss",
    "TokenSpan",
    "ctc_backend",
    "ctc_loss",
    "forced_align",
    "fuse",
    "fuse_status",
    "install",
    "joint_rnnt_loss",
    "lattice_align",
    "lattice_loss",
    "linear_ctc_loss",
    "linear_rnnt_loss",
    "maximum_path",
    "merge_tokens",
    "rnnt_align",
    "rnnt_loss",
    "tdt_loss",
    "unfuse",
    "uninstall",
]

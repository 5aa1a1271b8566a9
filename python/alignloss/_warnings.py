"""What doubtful input is told."""

import warnings

_warned: set[str] = set()


def warn_once(subject: str, message: str) -> None:
    """Once in a process, whatever the filters, as a training loop would say it at every step."""
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(f"alignloss: {message} This is said once.", stacklevel=3)


def warn_of_lost_gain(message: str) -> None:
    """For something that we were asked to serve, and do not."""
    warnings.warn(f"alignloss: {message}", stacklevel=2)


def warn_of_blank_label(objection: str) -> None:
    warn_once(
        "blank label",
        f"{objection}. As in the original loss, it counts as a label that emits the blank, so a "
        "model cannot learn to output it. Check the blank's class and the targets' lengths.",
    )

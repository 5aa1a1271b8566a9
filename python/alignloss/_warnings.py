"""What doubtful input is told, and a user who does not get the gain that was asked for."""

import warnings

from . import _report

_warned: set[str] = set()


def warn_once(subject: str, message: str, *, is_lost_gain: bool = False) -> None:
    """Once in a process, whatever the filters, as a training loop would say it at every step.

    Under `alignloss run` it is once in all the processes, and `--strict` refuses a lost gain.
    """
    if is_lost_gain and "strict" in _report.FLAGS:
        _report.lost(message)
    if subject not in _warned:
        _warned.add(subject)
        if _report.is_first_to_say(subject):
            warnings.warn(f"alignloss: {message} This is said once.", stacklevel=3)


def warn_of_lost_gain(message: str) -> None:
    """For something that we were asked to serve, and do not."""
    if _report.IS_ON:
        _report.lost(message)
    else:
        warnings.warn(f"alignloss: {message}", stacklevel=2)


def warn_of_blank_label(objection: str) -> None:
    warn_once(
        "blank label",
        f"{objection}. As in the original loss, it counts as a label that emits the blank, so a "
        "model cannot learn to output it. Check the blank's class and the targets' lengths.",
    )

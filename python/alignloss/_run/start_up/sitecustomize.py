"""Python runs this as it starts. Recipes also start Pythons as old as 2.7, which must parse it."""

import sys

if sys.version_info >= (3, 10):  # noqa: UP036
    import _alignloss_watcher

    _alignloss_watcher.start()

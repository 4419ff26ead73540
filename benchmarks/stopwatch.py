"""The time inside a callback's own hooks, for where a step's noise is larger than all of it."""

import contextlib
import functools
import time
from unittest import mock


@contextlib.contextmanager
def stopwatch(kind):
    """Gives a list that fills with the seconds of each call."""
    spent = []

    def timed(hook):
        @functools.wraps(hook)
        def call(*args, **kwargs):
            started = time.perf_counter()
            hook(*args, **kwargs)
            spent.append(time.perf_counter() - started)

        return call

    names = ("setup", "teardown", *(name for name in vars(kind) if name.startswith("on_")))
    with mock.patch.multiple(kind, **{name: timed(getattr(kind, name)) for name in names}):
        yield spent

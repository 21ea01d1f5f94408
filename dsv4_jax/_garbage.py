"""Python's collector, for the processes that are our own. The library leaves it alone."""

import atexit
import gc


def collect_rarely() -> None:
    """Tracing makes many objects that live long, and a full pass over those of Flash takes most of a second."""
    gc.set_threshold(200_000, 20, 50)
    atexit.register(gc.freeze)  # Python would make several such passes as it exits.

"""The most memory that a call holds at once."""

import tracemalloc


def peak_bytes(call):
    """The lesser of two tries, which `call` is given the number of.

    Now and then Python rebuilds its table of interned strings, which holds every part of a path.
    That takes megabytes in a long test run, whatever the call does, but not twice in a row.
    """
    peaks = []
    for attempt in range(2):
        tracemalloc.start()
        try:
            call(attempt)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)

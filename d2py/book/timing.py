"""Timing rivals in turns, and noticing a machine that is too busy for the comparison."""

import hashlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from IPython.display import display

from d2py.utils.cores import default_threads

_ROUNDS = 7
_LEAST_FREE = 0.8  # the share of the cores' time that a comparison needs
_MOST_SPREAD = 0.3  # the middle half of a rival's turns, over their median


def race(rivals: Mapping[str, Callable[[], Any]], seconds: float = 0.1) -> dict[str, float]:
    """The median milliseconds of a call of each rival. Says so if the machine was too noisy.

    The rivals take turns, so that a drift in the machine's speed affects them all alike. Each gets
    about `seconds` in all, and one that is slower than that gets a single call.
    """
    turns: dict[str, list[float]] = {name: [] for name in rivals}
    spent = dict.fromkeys(rivals, 0.0)
    for number in range(1, _ROUNDS + 1):
        for name, call in rivals.items():
            calls = []
            while spent[name] < seconds * number / _ROUNDS:
                start = time.perf_counter()
                call()
                calls.append(time.perf_counter() - start)
                spent[name] += calls[-1]
            if calls:
                turns[name].append(float(np.median(calls)))
    quartiles = [np.percentile(times, [25, 50, 75]) for times in turns.values()]
    warn_if_noisy(max((high - low) / middle for low, middle, high in quartiles))
    return {name: 1e3 * float(np.median(times)) for name, times in turns.items()}


def warn_if_noisy(spread: float = 0.0) -> None:
    """Show a notice if other programs are using the cores, or if times scattered by `spread`."""
    if (free := free_share()) < _LEAST_FREE:
        cause = f"other programs took {1 - free:.0%} of its cores' time"
    elif spread > _MOST_SPREAD:
        cause = f"repeated timings differed by {spread:.0%}"
    else:
        return
    notice = (
        f"This machine was too noisy for these timings: {cause}. They may contradict the text, "
        "above all where threads are compared. Run the page again on an idle machine."
    )
    display({"text/markdown": f"> **Note.** {notice}", "text/plain": notice}, raw=True)


def free_share(seconds: float = 0.05) -> float:
    """The share of its cores' time that this process gets when it tries to use them all."""
    threads, block = default_threads(), bytes(1 << 20)

    def work(_: int) -> None:
        while time.perf_counter() - start < seconds:
            hashlib.sha256(block)  # lets go of Python's lock, so the threads run side by side

    # The whole process's time: an engine's threads that still spin are not another program.
    start, used = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    return (time.process_time() - used) / (time.perf_counter() - start) / threads

"""Wall-clock timing of eager calls."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

type Call = Callable[[], Any]

_ROUND_COUNT, _SECONDS_PER_ROUND = 7, 0.003
_SLOW_CALL_ROUND_COUNT, _SLOW_CALL_SECONDS = 3, 0.02


def time_loop(call: Call, call_count: int, synchronize: Callable[[], None]) -> float:
    """Returns the seconds per `call` in a loop of `call_count` calls, Python overhead included."""
    synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        call()
    synchronize()
    return (time.perf_counter() - start) / call_count


def time_eager_calls(calls: Sequence[Call], synchronize: Callable[[], None]) -> list[float]:
    """Returns the median microseconds of each of `calls`, in interleaved rounds to cancel drift."""
    # The first sample of each call only sizes its loops.
    samples = [[time_loop(call, 1, synchronize)] for call in calls]
    for round_index in range(_ROUND_COUNT):
        for call, seconds in zip(calls, samples, strict=True):
            if round_index < _SLOW_CALL_ROUND_COUNT or min(seconds) < _SLOW_CALL_SECONDS:
                call_count = max(int(_SECONDS_PER_ROUND / min(seconds)), 1)
                seconds.append(time_loop(call, call_count, synchronize))
    return [statistics.median(seconds[1:]) * 1e6 for seconds in samples]

import itertools
import sys
import threading
import time
from contextlib import suppress

import pytest

from rushlight.core.workers import Workers
from tests.support.processes import PATIENCE


def test_results_come_in_order_and_errors_reach_the_caller():
    with Workers(3, "test") as pool:
        assert list(pool.map(pow, range(20), [2] * 20)) == [n * n for n in range(20)]
        with pytest.raises(ZeroDivisionError):
            pool.submit(divmod, 1, 0).result()


def test_jobs_run_side_by_side_and_their_threads_end():
    together = threading.Barrier(3, timeout=PATIENCE)

    def meet(_):
        together.wait()
        return threading.current_thread()

    with Workers(3, "test") as pool:
        threads = set(pool.map(meet, range(6)))
    for thread in threads:
        thread.join(PATIENCE)
    assert [thread.is_alive() for thread in threads] == [False] * 3


def interrupt_at(number):
    """A tracer that raises where a signal's handler could run: as a function starts, or as it returns."""
    events = itertools.count()

    def trace(frame, event, _):
        if event in ("call", "return") and next(events) == number:
            raise KeyboardInterrupt
        return trace

    return trace


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_no_job_runs_after_the_block_wherever_ctrl_c_lands():
    late, finished, moments = [], False, itertools.count()
    while not finished:
        closed = threading.Event()

        def job(_, closed=closed):
            time.sleep(0.001)
            late.append(closed.is_set())

        with suppress(KeyboardInterrupt, RuntimeError), Workers(2, "test") as pool:
            sys.settrace(interrupt_at(next(moments)))
            try:
                list(pool.map(job, range(3)))
                # A tracer that raises is removed, even where a finaliser swallows the interrupt.
                finished = sys.gettrace() is not None
            finally:
                sys.settrace(None)
        closed.set()
    assert next(moments) > 50
    assert not any(late)

import signal
import sys

import pytest

from gpujobs.scheduler.workers.signals import Interrupts


@pytest.fixture(autouse=True)
def _own_handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGCHLD)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_handler_that_calls_the_one_before_it_still_stops_the_program_after_the_run():
    with Interrupts(60).held_back():
        before = signal.signal(signal.SIGINT, lambda number, frame: before(number, frame))
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_children_that_die_while_a_stop_is_delivered_do_not_replace_it():
    def on_call(frame, event, _):
        if event == "call":
            signal.raise_signal(signal.SIGCHLD)

    signal.signal(signal.SIGCHLD, lambda *_: None)
    interrupts = Interrupts(60)
    with pytest.raises(KeyboardInterrupt), interrupts.held_back():
        signal.raise_signal(signal.SIGINT)
        sys.setprofile(on_call)
        try:
            interrupts.deliver()
        finally:
            sys.setprofile(None)

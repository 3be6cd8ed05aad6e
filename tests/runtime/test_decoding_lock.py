import threading
from concurrent.futures import ThreadPoolExecutor

from fmx.runtime.decoding_lock import DecodingLock


def overlap(lock, patience):
    """Say whether two threads can be inside at once."""
    meeting = threading.Barrier(2)

    def meet():
        with lock.decoding(10**9):
            return meeting.wait(patience)

    with ThreadPoolExecutor(2) as threads:
        return all(future.exception() is None for future in [threads.submit(meet), threads.submit(meet)])


def test_only_brief_work_takes_turns():
    lock = DecodingLock()
    assert overlap(lock, 30)  # and with so many items, that counts as brief
    assert not overlap(lock, 0.1)
    with lock.decoding(0):
        pass
    assert overlap(lock, 30)

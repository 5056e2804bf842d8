"""Ends a job whose nodes no longer hear each other.

A collective's own timeout must outlast the slowest save or download, so it is long. A heartbeat goes on through those.
"""

import os
import sys
import threading
from contextlib import suppress

from torch.distributed import DistError, Store, distributed_c10d

from vl_lightning.errors import UserError

TIMEOUT_VARIABLE = "VL_LIGHTNING_LINK_TIMEOUT"
_DEFAULT_SECONDS = 300
_BEATS = 20  # in one timeout
_DONE = -(1 << 60)


class LinkWatch:
    """Each rank counts up in the rendezvous store. Rank 0 listens to all others, and they listen to rank 0."""

    def __init__(self, name: str, rank: int, world_size: int) -> None:
        self._name = name
        self._rank = rank
        self._timeout = link_timeout()
        peers = [0] if rank else range(1, world_size)
        self._counts = dict.fromkeys(peers, 0)
        self._is_done = False
        self._stopped = threading.Event()
        store = distributed_c10d._get_default_store().clone()  # a connection of its own, as a call may never return
        self._beating = threading.Thread(target=self._beat, args=(store,), name="link-beat", daemon=True)
        self._beating.start()
        threading.Thread(target=self._listen, name="link-watch", daemon=True).start()

    def stop(self, is_done: bool) -> None:
        """A rank that is done tells the others not to wait for it."""
        self._is_done = is_done
        self._stopped.set()
        self._beating.join(timeout=5)

    def _beat(self, store: Store) -> None:
        with suppress(DistError):  # the counts then stand still
            while not self._stopped.wait(self._timeout / _BEATS / 2):
                store.add(f"{self._name}/{self._rank}", 1)
                self._counts = {peer: store.add(f"{self._name}/{peer}", 0) for peer in self._counts}
            if self._is_done:
                store.add(f"{self._name}/{self._rank}", _DONE)

    def _listen(self) -> None:
        """It counts its own rounds and not the clock, so that a job which was suspended as a whole goes on."""
        before = self._counts
        silences = dict.fromkeys(before, 0)
        while not self._stopped.wait(self._timeout / _BEATS):
            now = self._counts
            for peer, count in now.items():
                is_silent = count == before[peer] and count >= 0
                silences[peer] = silences[peer] + 1 if is_silent else 0
                if silences[peer] >= _BEATS:
                    self._end(peer)
            before = now

    def _end(self, peer: int) -> None:
        """The main thread waits in a collective, where no exception can reach it."""
        message = (
            f"error: Rank {self._rank} has not heard from rank {peer} for {self._timeout:g} s ({TIMEOUT_VARIABLE}): "
            "the link is cut, or that node is down. Run the same command again to resume."
        )
        print(message, file=sys.stderr, flush=True)
        os._exit(1)


def link_timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_SECONDS)
    with suppress(ValueError):
        if 0 < float(text) < threading.TIMEOUT_MAX:
            return float(text)
    raise UserError(f"{TIMEOUT_VARIABLE} is {text!r}; it must be a number of seconds above 0.")

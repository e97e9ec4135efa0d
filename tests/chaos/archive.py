"""Copies what the runs store before retention removes it, and watches that retention takes nothing early."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from urllib.parse import unquote

from .broker import Broker
from .evidence import Evidence
from .nats import WINDOW, Nats, Refused, Stored
from .wait import holds_in_time

STORES = ("log", "result", "blob", "text")
# A run's messages are looked for this many seconds before it may expire.
LOOK_AHEAD = 3.0
# What stays when every run has expired, by stream. Sessions are not set to expire.
LASTING: dict[str, tuple[str, ...]] = {store: () for store in (*STORES, "inbox", "wait", "key")} | {
    "index": ("index.schedule.", "index.pause.", "index.session.", "index.ended."),
    "label": ("label.backfill",),
}


class Archive:
    """Reads each stream by its sequences, so it knows of any message that it has missed. A removal is for good, so a
    run that is whole just before it may expire has never been touched."""

    def __init__(self, broker: Broker, evidence: Evidence, retention: float) -> None:
        # How many runs were found whole, and for how many the look came too late to tell.
        self.whole, self.unseen = 0, 0
        self._nats, self._evidence, self._retention = broker.connect(), evidence, retention
        self._breaches: list[str] = []
        self._copied_to = dict.fromkeys(STORES, 0)
        # A node that was cut off may deny having a message, so these are asked for again.
        self._missing: dict[str, set[int]] = {store: set() for store in STORES}
        # Each root run's sequences in each stream, and the time at which it may expire, until it has been looked at.
        self._sequences: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._expires_at: dict[str, float] = {}
        # The sequence of the latest copy of each chunk.
        self._chunks: dict[str, int] = {}
        self._lock = threading.Lock()
        # Text expires by its own age, so its copying must not wait for another stream to be served again.
        self._text_nats, self._text_lock = broker.connect(), threading.Lock()
        self._stopped = threading.Event()

    def start(self) -> None:
        for follow in (self._follow, self._follow_text):
            threading.Thread(target=follow, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        with self._lock:
            self._nats.close()
        with self._text_lock:
            self._text_nats.close()

    def catch_up(self) -> None:
        """Copies everything that is stored by now."""
        self._copy_text()
        with self._lock:
            for store in STORES:
                if store != "text" and not self._stopped.is_set():
                    self._copy(self._nats, store)

    def finish(self) -> None:
        """Copies the rest, and looks at the runs that are not due yet. Retention may have taken those too."""
        self.catch_up()
        with self._lock:
            self._look_before_expiry(self._retention)

    def breaches(self) -> Iterator[str]:
        yield from self._breaches
        for store, missing in self._missing.items():
            if missing:
                yield f"{len(missing)} messages of `{store}` were gone before they could be copied, from {min(missing)}"
        if self.unseen > self.whole:
            yield f"the checker was too late to see whether {self.unseen} runs were kept for long enough"

    def _follow(self) -> None:
        while not self._stopped.wait(0.5):
            # A broker that has just started may not know a stream yet.
            with contextlib.suppress(Refused):
                self.catch_up()
                with self._lock:
                    if not self._stopped.is_set():
                        self._look_before_expiry(LOOK_AHEAD)

    def _follow_text(self) -> None:
        while not self._stopped.wait(2):
            with contextlib.suppress(Refused):
                self._copy_text()

    def _copy_text(self) -> None:
        with self._text_lock:
            if not self._stopped.is_set():
                self._copy(self._text_nats, "text")

    def _copy(self, nats: Nats, store: str) -> None:
        last = nats.info(store)["state"]["last_seq"]
        missing = self._missing[store]
        wanted = [*sorted(missing)[-WINDOW:], *range(self._copied_to[store] + 1, last + 1)]
        missing.update(wanted)
        self._copied_to[store] = max(last, self._copied_to[store])
        for stored in nats.read_at(store, wanted):
            missing.remove(stored.sequence)
            self._keep(store, stored)

    def _keep(self, store: str, stored: Stored) -> None:
        self._evidence.add(stored)
        root = unquote(stored.subject.split(".")[1])
        # Text expires by its own age, even while its run goes on.
        if store != "text":
            self._sequences[root][store].append(stored.sequence)
        if store == "blob":
            self._drop_earlier_copy(stored, self._sequences[root][store])
        if store == "log" and root not in self._expires_at and self._evidence.has_ended(root):
            self._expires_at[root] = stored.at + self._retention

    def _drop_earlier_copy(self, chunk: Stored, sequences: list[int]) -> None:
        """Each try to submit stores the input again, and retention may remove the chunks of a try that has failed."""
        other = self._chunks.get(chunk.subject, 0)
        self._chunks[chunk.subject] = max(other, chunk.sequence)
        with contextlib.suppress(ValueError):
            sequences.remove(min(other, chunk.sequence))

    def _look_before_expiry(self, ahead: float) -> None:
        due = [root for root, expires_at in self._expires_at.items() if expires_at - ahead <= time.time()]
        # For each run that lacks something: in which stream, and when that was seen.
        lacks: dict[str, tuple[str, float]] = {}
        for store in STORES:
            roots = {sequence: root for root in due for sequence in self._sequences[root][store]}
            for sequence in self._nats.absent(store, list(roots)):
                lacks.setdefault(roots[sequence], (store, time.time()))
        for root in due:
            expires_at = self._expires_at.pop(root)
            del self._sequences[root]
            if root not in lacks:
                self.whole += 1
            elif (seen := lacks[root])[1] < expires_at:
                self._breaches.append(f"{root} had lost a message of `{seen[0]}` {expires_at - seen[1]:.1f} s early")
            else:
                self.unseen += 1


def await_expiry(nats: Nats) -> Iterator[str]:
    """Every run has ended, so nothing of them may stay. It waits for as long as retention makes progress."""

    def left() -> list[str]:
        return [
            one for store, lasting in LASTING.items() for one in nats.subjects(store) if not one.startswith(lasting)
        ]

    before = len(left())
    while not holds_in_time(lambda: not left(), pause=2):
        subjects = left()
        if len(subjects) >= before:
            yield f"{len(subjects)} subjects stay after their runs' retention, such as {', '.join(subjects[:5])}"
            return
        before = len(subjects)

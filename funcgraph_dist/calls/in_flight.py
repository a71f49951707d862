"""One caller's calls that have no outcome yet: sending them to Redis, and taking in their outcomes."""

import threading
from typing import assert_never

from funcgraph_dist.calls.caller import Caller
from funcgraph_dist.calls.recipients import LocalCall
from funcgraph_dist.futures.call import Call, Nested, Queued, Sleep
from funcgraph_dist.futures.completions import Completions
from funcgraph_dist.futures.roles import Pending
from funcgraph_dist.storage.journal import fields
from funcgraph_dist.storage.redis import commands
from funcgraph_dist.storage.redis.commands import Again
from funcgraph_dist.storage.redis.messages import CallSettled


class InFlight:
    def __init__(self, caller: Caller, completions: Completions) -> None:
        self.author = author = caller.author
        self.prefix = f"{author.journal.run_id}-{caller.id}"  # A call's id is this, a dot and its number.
        # Sleeps are kept apart from the other calls, since a caller may end without waiting for them.
        self.calls: dict[int, Pending] = {}
        self.sleeps: dict[int, Pending] = {}
        self._caller = caller
        self._journal = author.journal
        self._router = author.router
        self._completions = completions
        self._dormant: list[Call] = []
        # The listener must not wait for the lock of `Completions`, which is held over reads.
        self._arriving = threading.Lock()

    def listen(self) -> None:
        self._router.callers[self.prefix] = self

    def stop_listening(self) -> None:
        if self._router.callers.get(self.prefix) is self:  # A later attempt may have taken its place.
            del self._router.callers[self.prefix]

    def numbers(self, *, sleeps_too: bool = True) -> list[int]:
        return [*self.calls, *self.sleeps] if sleeps_too else list(self.calls)

    def name_of(self, n: int) -> str:
        return fields.record(self._caller.id, n)

    def seen_order(self, n: int) -> int | None:
        """The order of the latest outcome that is known of an open call, or 0. It is None for any other call."""
        future = self.calls.get(n) or self.sleeps.get(n)
        return None if future is None else future.call.order

    def local_call(self, n: int) -> LocalCall | None:
        future = self.calls.get(n)
        if future is None or not isinstance(target := future.call.target, Queued):
            return None
        return LocalCall(target.task, self._caller.surroundings, self._caller.loop)

    def _table(self, call: Call) -> dict[int, Pending]:
        return self.sleeps if isinstance(call.target, Sleep) else self.calls

    def expect(self, future: Pending) -> None:
        """Take the call's outcome in when it comes. This has to precede the write that brings it about."""
        self._table(future.call)[future.call.n] = future

    def send(self, call: Call, spec: bytes | Again) -> None:
        """Submit a new call with its packed `Spec`, or one that is on record again."""
        self._caller.surroundings.publish(self._journal)
        name, target = self.name_of(call.n), call.target
        if isinstance(target, Queued):
            self._journal.write(
                commands.submit_call(
                    name=name,
                    spec=spec,
                    lane=target.lane,
                    cache=target.cache,
                    watch_reads=self.author.reads is not None,
                    costs=target.costs,
                    overrides=target.overrides,
                )
            )
        elif isinstance(target, Sleep):
            self._journal.write(commands.submit_sleep(name=name, spec=spec, milliseconds=target.milliseconds))
        elif not isinstance(target, Nested):  # A nested entrypoint runs in its caller, and so is never sent.
            assert_never(target)

    def send_again(self, call: Call, *, retrying: bool = False) -> None:
        self.send(call, Again(call.order, retrying))

    def keep_dormant(self, call: Call) -> None:
        """Put off sending a call again until `restart_dormant`."""
        self._dormant.append(call)

    def restart_dormant(self) -> None:
        dormant, self._dormant = self._dormant, []
        for call in dormant:
            if not call.withdrawn and not self._caller.error:
                self.send_again(call)

    def detach(self, future: Pending) -> None:
        """Part the future from its record, whose outcome it then never gets, so that it can be bound to another."""
        with self._arriving:
            old = future.call
            old.withdrawn = True
            self._table(old).pop(old.n, None)
            future.call = Call(old.name, old.target)
            future.payload = b""

    def arrive(self, n: int, settled: CallSettled) -> None:
        """Take in an outcome, on the listener's thread."""
        with self._arriving:
            future = self.calls.get(n) or self.sleeps.get(n)
            if future is None or settled.order <= future.call.order:
                return
            call = future.call
            call.order = settled.order
            if settled.status == "cancelled":
                # An earlier attempt of the caller withdrew it. If the run was cancelled, Redis refuses this.
                if not self._caller.error:
                    self.send_again(call)
                return
            self.author.note_reads(settled.reads)
            call.status = settled.status
            future.payload, call.fetched = settled.payload, b""
            self._completions.add(future)
            self._table(call).pop(n, None)  # This comes last, so that the call is never in neither place.
        self._completions.wake()

    def withdraw(self, call: Call) -> None:
        self._table(call).pop(call.n, None)
        self._journal.write(commands.withdraw_call(name=self.name_of(call.n), stop_if_running=True))
        call.withdrawn = True

    def withdraw_all(self, *, running_too: bool) -> None:
        for n in self.numbers(sleeps_too=running_too):
            self._journal.write(commands.withdraw_call(name=self.name_of(n), stop_if_running=running_too))

    def only_sleeps(self, shortest_ms: float) -> bool:
        """Whether there is something open, and all of it is sleeps that long or calls that are themselves asleep."""
        if not (self.sleeps or self.calls):
            return False
        if not all(f"{self.prefix}.{n}" in self._router.asleep for n in list(self.calls)):
            return False
        targets = [each.call.target for each in list(self.sleeps.values())]
        return all(isinstance(each, Sleep) and each.milliseconds >= shortest_ms for each in targets)

    def sleep_names(self, sleeps: list[int], calls: list[int]) -> list[str]:
        """The names of these sleeps, and of the ones that these calls are asleep for."""
        below = [name for n in calls for name in self._router.asleep[f"{self.prefix}.{n}"]]
        return [*map(self.name_of, sleeps), *below]

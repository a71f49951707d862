"""A client process. It sees each order through to a value, resuming after errors as an application would.

An order is a file, open/<thread>.<owner's pid>. Whoever renames it takes over from a dead or frozen owner.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from funcgraph_dist import Command, EmptyInputError, RunCancelledError, StorageError, ThreadBusyError
from tests.chaos import flows, terms
from tests.chaos.notes import note, place, read, shared_folder

AT_ONCE = 4


class Order:
    def __init__(self, thread, flow, n, how):
        self.thread, self.flow, self.n, self.how = thread, getattr(flows, flow), n, how
        self.config = {"configurable": {"thread_id": thread}}
        self.followed, self.chunks = None, []

    def has_run(self):
        try:
            return self.flow.attach(self.config)
        except (LookupError, StorageError):
            return None

    def see_through(self):
        input = None if self.has_run() else self.n
        while True:
            try:
                result = (self.cancel if self.flow is flows.endless else self.advance)(input)
                if not isinstance(result, dict):
                    return note("value", thread=self.thread, value=result)
                input = Command(resume={each.id: terms.answer(each.value) for each in result["__interrupt__"]})
            except EmptyInputError:
                input = self.n
            except Exception as error:
                note("error", thread=self.thread, error=f"{type(error).__name__}: {error}")
                input = None
                time.sleep(0.25)

    def advance(self, input):
        if self.how == "invoke":
            return self.flow.invoke(input, self.config)
        if self.how == "ainvoke":
            return asyncio.run(self.flow.ainvoke(input, self.config))
        run = self.flow.start(self.n, self.config, idempotency_key="first")
        if input != self.n:
            with contextlib.suppress(ThreadBusyError):
                self.flow.start(input, self.config)
        if self.flow in (flows.talk, flows.slow):
            try:
                self.follow(run)
            except StorageError as error:  # A full Redis may have refused a chunk, and then the stream says so.
                if "lost chunks" not in str(error):
                    raise
        return self.flow.attach(self.config).result()

    def follow(self, run):
        """Leave the stream after every third chunk, and rejoin it."""
        if run.id != self.followed:  # Redis lost the last one
            self.followed, self.chunks = run.id, []
        while True:
            with contextlib.closing(run.stream("custom", after=self.chunks[-1][0] if self.chunks else None)) as stream:
                before = len(self.chunks)
                for chunk in itertools.islice(stream, 3):
                    self.chunks.append((chunk.cursor, chunk.data))
            if len(self.chunks) == before:
                break
        whole = [chunk.data for chunk in run.stream("custom")]
        note("stream", run=run.id, rejoined=[data for _, data in self.chunks], whole=whole)

    def cancel(self, input):
        """Cancel the run from outside, and see that whoever waits for it hears."""
        with ThreadPoolExecutor(1) as pool:
            waiter = pool.submit(run.result) if (run := self.has_run()) else pool.submit(self.advance, self.n)
            while not (waiter.done() or self.has_run()):
                time.sleep(0.05)
            time.sleep(self.n % 10 / 10)
            if run := self.has_run():
                run.cancel()
                note("cancelled", thread=self.thread, run=run.id)
            error = waiter.exception()
        if run and (isinstance(error, RunCancelledError) or run.status == "failed"):  # it may have failed first
            return "cancelled"
        return waiter.result()


def adopt(path):
    try:
        order = Order(*json.loads(path.read_text()))
        with contextlib.suppress(psutil.NoSuchProcess):
            if owner := int(path.suffix[1:]):
                # A frozen owner may be about to send the input, which would begin a second run.
                frozen = psutil.Process(owner).status() == psutil.STATUS_STOPPED
                if not (frozen and order.has_run()):
                    return None
        return path.rename(path.with_suffix(f".{os.getpid()}"))
    except FileNotFoundError:
        return None


def carry_out(path):
    with contextlib.suppress(FileNotFoundError):
        Order(*json.loads(path.read_text())).see_through()
        path.unlink()


def main(name, names):
    folder, chance, busy = shared_folder(), random.Random(name), []
    print("ready")
    for number in itertools.count():
        waiting, stopping = list((folder / "open").iterdir()), (folder / "stop").exists()
        busy = [thread for thread in busy if thread.is_alive()]
        if stopping and not waiting and not busy:
            return
        paths = list(filter(None, map(adopt, waiting)))
        if not stopping and len(busy) + len(paths) < AT_ONCE:
            how = chance.choice(["invoke", "ainvoke", "start", "start"])
            paths.append(
                place(folder, f"{name}-{number}", chance.choice(names), chance.randrange(200), how, os.getpid())
            )
        for path in paths:
            busy.append(threading.Thread(target=carry_out, args=[path], daemon=True))
            busy[-1].start()
        time.sleep(0.1)


def delete():
    for each in read(shared_folder()):
        if each.kind == "order":
            flows.saver.delete_thread(each.thread)
    flows.cache.clear()

"""A TCP proxy on loopback, in front of a test's Redis, that loses or alters what passes through it."""

import contextlib
import socket
import threading
import weakref

import hiredis

from tests.harness import free_port


class Proxy:
    """`on_request(data)` and `on_reply(request, data)` return the bytes to pass on, or None to cut the connection."""

    def __init__(self, server, cap=None):
        """With `cap`, it refuses requests of more bytes than that, as some hosts do."""
        self.on_request = lambda data: data
        self.on_reply = lambda request, data: data
        self.server = server  # where new connections go
        self._cap = cap
        self._freezes = 0
        self._listener = socket.create_server(("127.0.0.1", free_port()))
        self._sockets = weakref.WeakSet([self._listener])
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    self._join(client, socket.create_connection(("127.0.0.1", self.server.port)))
                except OSError:  # Redis is down
                    _cut(client)

    def freeze(self):
        """Leave the connections so far half-open: they swallow all that is sent, and never answer."""
        self._freezes += 1

    def _join(self, client, server):
        request, freezes, reader = b"", self._freezes, hiredis.Reader()

        def forward(data):
            nonlocal request
            request = data
            if freezes != self._freezes:
                return b""
            return self.on_request(b"".join(within_cap(data)) if self._cap else data)

        def within_cap(data):
            reader.feed(data)
            while command := reader.gets():
                if len(packed := hiredis.pack_command(tuple(command))) <= self._cap:
                    yield packed
                else:
                    client.sendall(b"-ERR max request size exceeded\r\n")

        def back(data):
            return self.on_reply(request, data) if freezes == self._freezes else b""

        self._sockets.update((client, server))
        for args in ((client, server, forward), (server, client, back)):
            threading.Thread(target=_pump, args=args, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _cut(*self._sockets)


def _pump(source, target, alter):
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (data := source.recv(1 << 20)) and (data := alter(data)) is not None:
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)  # which ends the other direction, and that closes it
    _cut(source)


def _cut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()

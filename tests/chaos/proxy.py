"""A loopback relay in front of Redis, which can lose a reply after Redis has acted on the request."""

import contextlib
import socket
import threading

from tests.harness import free_port


class Proxy(contextlib.AbstractContextManager):
    def __init__(self, redis_port):
        self._target = ("127.0.0.1", redis_port)
        self._listener = socket.create_server(("127.0.0.1", port := free_port()))
        self.url = f"redis://127.0.0.1:{port}/0"
        self.replies_to_lose = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *_):
        _hang_up(self._listener)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink, is_reply):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if is_reply and self.replies_to_lose > 0:
                    self.replies_to_lose -= 1
                    break
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)  # which ends the other direction, and that closes it
        _hang_up(source)


def _hang_up(end):
    with end, contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)

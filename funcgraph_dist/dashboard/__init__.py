"""The dashboard: pages rendered on the server from the same views and actions as the `funcgraph` command."""

import socket

from waitress.server import create_server

from funcgraph_dist.dashboard.pages import create_app

_LARGEST_FORM = 2**20


class Server:
    """Listens as soon as it is made, and answers once it is run."""

    def __init__(self, host: str, port: int, token: str | None) -> None:
        app = create_app(token)
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        self._server = create_server(
            app, sockets=[listener], threads=8, max_request_body_size=_LARGEST_FORM, ident="funcgraph"
        )

    def run(self) -> None:
        self._server.run()

"""Who may use the dashboard: those who have its token, and for changes only its own pages."""

import hashlib
import hmac
import ipaddress
from urllib.parse import quote, urlencode, urlsplit

from flask import Flask, Response, abort, make_response, redirect, render_template, request
from flask.typing import ResponseReturnValue

_OPEN_TO_ALL = ("static", "pages.health")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def protect(app: Flask, token: str | None) -> None:
    @app.before_request
    def check() -> ResponseReturnValue | None:
        if request.method not in ("GET", "HEAD") and _is_cross_site():
            abort(403, "This request came from another site. Use the dashboard's own pages.")
        if request.endpoint in _OPEN_TO_ALL:
            return None
        if token is not None:
            return _check_token(token)
        if not is_loopback(urlsplit(f"//{request.host}").hostname or ""):
            # Any site can point a name of its own at 127.0.0.1, and its scripts would then count as ours.
            abort(403, "Without a token, the dashboard answers only as localhost or 127.0.0.1.")
        return None

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response


def _is_cross_site() -> bool:
    """Browsers send one of these headers with every post. Another port of this host is another site too."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site != "same-origin"
    return request.origin is not None and request.origin.partition("://")[2] != request.host


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(text: str) -> str:
    return hashlib.sha256(f"funcgraph dashboard {text}".encode(errors="replace")).hexdigest()


def _check_token(token: str) -> ResponseReturnValue | None:
    # Cookies are shared by all ports of a host, so each dashboard names its own.
    cookie, expected = f"funcgraph-{request.server[1] if request.server else ''}", _digest(token)
    offered = request.values.get("token")
    if offered is not None and hmac.compare_digest(_digest(offered.strip()), expected):
        # The token leaves the address bar. A path that starts with two slashes would lead to another site.
        query = urlencode({name: value for name, value in request.args.items() if name != "token"})
        response = make_response(redirect(f"/{quote(request.path.lstrip('/'))}?{query}".removesuffix("?"), 303))
        response.set_cookie(cookie, expected, httponly=True, samesite="Lax")
        return response
    bearer = request.authorization.token if request.authorization else None
    if bearer and hmac.compare_digest(_digest(bearer), expected):
        return None
    if hmac.compare_digest(request.cookies.get(cookie, "").encode(), expected.encode()):
        return None
    return render_template("token.html", wrong=offered is not None), 401, {"WWW-Authenticate": "Bearer"}

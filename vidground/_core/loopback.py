"""The request checks that every HTTP server of vidground applies."""

import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

HOST = "127.0.0.1"

_HOST_HEADER_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]+)?")  # ssh -L may use any port


class SameOriginMiddleware:
    """Rejects HTTP and WebSocket requests with a non-loopback Host, or an Origin other than Host.

    The first indicates DNS rebinding. The second is a page of another site, or of another user's
    server on this machine. CORS is no substitute, since browsers do not apply it to WebSockets.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._app
        if scope["type"] != "lifespan" and (rejection := _create_rejection(Headers(scope=scope))):
            handler = WebSocketClose() if scope["type"] == "websocket" else rejection
        await handler(scope, receive, send)


def _create_rejection(headers: Headers) -> JSONResponse | None:
    host, origin = headers.get("Host", ""), headers.get("Origin")
    if not _HOST_HEADER_PATTERN.fullmatch(host):
        return JSONResponse({"detail": f"Host {host!r} is neither {HOST} nor localhost."}, 400)
    if origin not in (None, f"http://{host}"):
        return JSONResponse({"detail": f"Origin {origin!r} differs from Host {host!r}."}, 403)
    return None

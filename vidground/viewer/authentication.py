"""Token authentication, as in Jupyter."""

import os
import secrets

from starlette.requests import Request
from starlette.responses import Response

TOKEN_VARIABLE = "VIDGROUND_VIEWER_TOKEN"  # not an option: `ps` shows arguments to every user


def create_token() -> str:
    return os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(24)


def is_authenticated(request: Request, token: str) -> bool:
    """Whether `token` is in the query, the Authorization header or the cookie."""
    candidates = [
        request.query_params.get("token", ""),
        request.headers.get("Authorization", "").removeprefix("token "),
        request.cookies.get(_get_cookie_name(request), ""),
    ]
    return any(secrets.compare_digest(value.encode(), token.encode()) for value in candidates)


def set_token_cookie(request: Request, response: Response, token: str) -> None:
    """The browser sends the cookie with the page's requests, including those of `<video>`."""
    response.set_cookie(_get_cookie_name(request), token, httponly=True, samesite="strict")


def _get_cookie_name(request: Request) -> str:
    """Browsers share cookies between a host's ports, so two viewers need different names."""
    return f"vidground-token-{request.headers['Host'].partition(':')[2]}"

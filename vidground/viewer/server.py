"""The viewer's HTTP routes and access control."""

import json
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote, urlencode

import uvicorn
from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from vidground._core.errors import VidgroundError
from vidground._core.loopback import HOST, SameOriginMiddleware
from vidground.grounding.search.moments import Modality
from vidground.pipeline.decoding.frames import MAX_DURATION_SECONDS
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.transcoding import SEGMENT, THUMBNAIL
from vidground.storage.errors import NotStoredError
from vidground.viewer.authentication import is_authenticated, set_token_cookie
from vidground.viewer.service import SEGMENT_SECONDS, ViewerService

RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; media-src 'self' blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # this port may later serve another store
}


class _AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()  # ASCII-escaped: a file name may be invalid UTF-8


def _decode_video_key(video: str) -> str:
    try:
        return unquote(video, errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise NotStoredError(f"The store has no video {video!r}.") from error


VideoId = Annotated[str, Depends(_decode_video_key)]
SetId = Annotated[str, Query(alias="set")]


def build_app(service: ViewerService, token: str) -> FastAPI:
    app = FastAPI(
        openapi_url=None, default_response_class=_AsciiJsonResponse
    )  # its docs load from other hosts

    @app.middleware("http")
    async def authorize_request(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        # Other sites may only link to the index page.
        is_cross_site = request.headers.get("Sec-Fetch-Site", "none") not in {"none", "same-origin"}
        if is_cross_site and request.scope["path"] != "/":
            return _AsciiJsonResponse({"detail": "Cross-site requests are not allowed."}, 403)
        if not is_authenticated(request, token):
            message = "The token is missing or invalid. Open the URL that `vidground view` printed."
            return _AsciiJsonResponse({"detail": message}, 403)
        response = await call_next(request)
        response.headers.update(RESPONSE_HEADERS)
        if "token" in request.query_params:
            set_token_cookie(request, response, token)
        return response

    app.add_middleware(SameOriginMiddleware)  # added last, so it runs first

    def handle_user_error(request: Request, error: Exception) -> Response:
        return _AsciiJsonResponse(
            {"detail": str(error)}, 404 if isinstance(error, NotStoredError) else 400
        )

    app.add_exception_handler(VidgroundError, handle_user_error)
    _add_json_routes(app, service)
    _add_media_routes(app, service)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _add_json_routes(app: FastAPI, service: ViewerService) -> None:
    @app.get("/api/ping")
    async def answer_ping() -> Response:  # async, so that it never waits for a worker thread
        return Response(status_code=204)

    @app.get("/api/store")
    def get_store() -> Response:
        return _AsciiJsonResponse(service.get_overview())

    @app.get("/api/video")
    def get_video(video_id: VideoId) -> Response:
        return _AsciiJsonResponse(service.get_video(video_id))

    @app.get("/api/playback")
    def get_playback_info(video_id: VideoId) -> Response:
        return _AsciiJsonResponse(service.get_playback_info(video_id))

    @app.get("/api/classifiable")
    def list_classifiable_sets(video_id: VideoId) -> Response:
        return _AsciiJsonResponse(service.list_classifiable_sets(video_id))

    @app.get("/api/classes")
    def get_classes(video_id: VideoId, set_id: SetId) -> Response:
        return _AsciiJsonResponse(service.get_classes(video_id, set_id))

    @app.get("/api/search")
    def find_moments(
        sentence: str, video: str | None = None, within: Modality | None = None
    ) -> Response:
        return _AsciiJsonResponse(
            service.find_moments(sentence, _decode_video_key(video) if video else None, within)
        )


def _add_media_routes(app: FastAPI, service: ViewerService) -> None:
    @app.get("/api/file")
    def get_file(video_id: VideoId) -> Response:
        transcoder = service.get_transcoder(video_id)
        if transcoder.media_type is None:
            raise InputError(f"Browsers cannot play {transcoder.path}. Request its segments.")
        return FileResponse(transcoder.path, media_type=transcoder.media_type)

    @app.get("/api/segment")
    def get_segment(
        video_id: VideoId,
        index: Annotated[int, Query(ge=0, le=MAX_DURATION_SECONDS // SEGMENT_SECONDS)],
    ) -> Response:
        span = index * SEGMENT_SECONDS, (index + 1) * SEGMENT_SECONDS
        return Response(
            service.get_transcoder(video_id).render(*span, SEGMENT), media_type="video/mp4"
        )

    @app.get("/api/still")
    def get_thumbnail(
        video_id: VideoId, seconds: Annotated[float, Query(ge=0, le=MAX_DURATION_SECONDS)]
    ) -> Response:
        image = service.get_transcoder(video_id).render(seconds, seconds + 0.01, THUMBNAIL)
        return Response(image, media_type="image/jpeg")

    @app.get("/api/heatmap")
    def render_heatmap(video_id: VideoId, set_id: SetId) -> Response:
        return Response(service.render_heatmap(video_id, set_id), media_type="image/png")

    @app.get("/api/maps")
    def render_score_maps(video_id: VideoId, sentence: str) -> Response:
        return Response(service.render_score_maps(sentence, video_id), media_type="image/png")


def create_listener(port: int) -> socket.socket:
    """Port 0 selects a free port."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
        ) from error


def build_url(listener: socket.socket, token: str) -> str:
    return f"http://{HOST}:{listener.getsockname()[1]}/?{urlencode({'token': token})}"


def create_server(service: ViewerService, token: str) -> uvicorn.Server:
    # A paused player keeps its connection open, which would block the shutdown after Ctrl-C.
    config = uvicorn.Config(
        build_app(service, token), log_level="warning", timeout_graceful_shutdown=1
    )
    return uvicorn.Server(config)

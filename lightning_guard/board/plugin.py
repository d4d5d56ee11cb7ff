"""The Guard tab's routes. TensorBoard finds this class through an entry point."""

import json
from collections.abc import Callable
from functools import partial
from posixpath import splitext
from typing import Any

from tensorboard import errors, plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request, Response
from werkzeug.datastructures import Headers
from werkzeug.http import generate_etag

from lightning_guard.board import views
from lightning_guard.board.assets import CONTENT_TYPES, assets
from lightning_guard.board.event_reader import EventSource
from lightning_guard.board.heat_map_tiles import HEAT_MAPS
from lightning_guard.findings.fields import json_safe
from lightning_guard.findings.store import NewerFormatError
from lightning_guard.findings.tensorboard_events import PLUGIN_NAME


class GuardPlugin(TBPlugin):  # type: ignore[misc]
    """Serves the tab's files, and a run's findings and measurements as JSON."""

    plugin_name = PLUGIN_NAME

    def __init__(self, context: TBContext) -> None:
        self._context = context

    def frontend_metadata(self) -> FrontendMetadata:
        # The tab polls by itself: TensorBoard's reload button does not reach into a frame.
        return FrontendMetadata(
            es_module_path="/static/index.js", tab_name="Guard", disable_reload=True
        )

    def is_active(self) -> bool:
        """Leave it to TensorBoard, which shows the tab once any run has data under our name."""
        return False

    def get_plugin_apps(self) -> dict[str, Any]:
        routes: dict[str, Callable[[Request], Response]] = {
            f"/{listing.__name__}": partial(self._serve_listing, listing)
            for listing in (views.runs, views.unguarded, views.verdicts)
        }
        for name in ("run", *HEAT_MAPS):
            routes[f"/{name}"] = partial(self._serve_view, name)
        for path, text in assets().items():
            routes[f"/static/{path}"] = partial(_file, path, text)
        return {route: Request.application(serve) for route, serve in routes.items()}

    def _source(self, request: Request) -> EventSource:
        environ = request.environ
        return EventSource(
            self._context, plugin_util.context(environ), plugin_util.experiment_id(environ)
        )

    def _serve_listing(self, listing: Callable[[EventSource], Any], request: Request) -> Response:
        return _json(request, listing(self._source(request)))

    def _serve_view(self, view: str, request: Request) -> Response:
        def is_needed(name: str) -> bool:
            return name in ("run", view) if view in HEAT_MAPS else name not in HEAT_MAPS

        source, run = self._source(request), request.args.get("name", "")
        if "run" not in (records := source.records([run], is_needed).get(run, {})):
            raise errors.NotFoundError(f"No run named {run!r} has data for the Guard tab.")
        try:
            if view in HEAT_MAPS:
                return _json(request, views.heat_map(view, records))
            overview = views.overview(records, source.scalars(run), source.directories(run))
            return _json(request, overview)
        except NewerFormatError as error:
            return Respond(request, str(error), "text/plain", code=422)


class _Typed(Response):
    """Werkzeug takes the type off a 304, and TensorBoard warns of each answer that has none."""

    def get_wsgi_headers(self, environ: Any) -> Headers:
        headers = super().get_wsgi_headers(environ)
        headers["Content-Type"] = self.content_type
        return headers


def _file(path: str, text: str, request: Request) -> Response:
    return Respond(request, text, CONTENT_TYPES[splitext(path)[1]])


def _json(request: Request, content: Any) -> Response:
    """Answer with JSON, or with "not modified", so that polling an idle run transfers nothing."""
    body = json.dumps(json_safe(content), allow_nan=False).encode()
    response = _Typed.force_type(Respond(request, body, "application/json"))
    response.set_etag(generate_etag(body), weak=True)
    return response.make_conditional(request)

"""Where servers, frameworks and thread pools are patched, each as the program imports it.

Every patch is on a class, so it also reaches a server that is running already. While nobody follows
requests, a server gets the application itself.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from instrument import are_requests_followed, carried
from optap.live.safeguards import leave_out_this_frame, raise_if_interruption, warn_once
from optap.live.web import Application, Body, Exchange, current_exchange, is_unclaimed, serve_asgi, serve_wsgi

Patch = Callable[[Application], Application]

_ABSENT = object()
_SERVERS = "gunicorn.", "waitress.", "gevent.", "hypercorn.", "werkzeug.", "starlette.", "httpx"


def patch(module: ModuleType) -> None:
    """Patch those of a module's classes that its version has."""
    for place, change in PATCHES[module.__name__].items():
        class_name, name = place.split(".")
        if owner := getattr(module, class_name, None):
            original = inspect.getattr_static(owner, name, _ABSENT)
            if isinstance(change, _Served):
                change.install(owner, name, original)
            elif inspect.isfunction(original):
                setattr(owner, name, functools.wraps(original)(change(original)))


# Servers and test clients.


class _Served:
    """An attribute that holds an application. Only the server's functions that call it get it wrapped."""

    def __init__(self, serve: Application, *readers: str) -> None:
        """`readers` are how the names of those functions begin."""
        self._serve, self._readers = serve, readers

    def install(self, owner: type, name: str, default: object) -> None:
        if default is None or default is _ABSENT:
            self._name, self._default = name, default
            setattr(owner, name, self)

    def __get__(self, instance: object, owner: type) -> Any:
        application = self._default if instance is None else vars(instance).get(self._name, self._default)
        if application is _ABSENT:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        if are_requests_followed():
            caller = sys._getframe(1)
            is_server = caller.f_globals.get("__name__", "").startswith(_SERVERS)
            if is_server and caller.f_code.co_name.startswith(self._readers):
                return functools.partial(self._serve, application)
        return application

    def __set__(self, instance: object, application: object) -> None:
        vars(instance)[self._name] = application

    def __delete__(self, instance: object) -> None:
        if vars(instance).pop(self._name, _ABSENT) is _ABSENT:
            raise AttributeError(self._name)


def _changing_argument(change: Callable[[Any], Any]) -> Patch:
    """Make a patch that changes a method's first argument."""

    def wrap(original: Application) -> Application:
        def call(self: object, /, *args: Any, **kwargs: Any) -> Any:
            if args and are_requests_followed():
                args = change(args[0]), *args[1:]
            try:
                return original(self, *args, **kwargs)
            except BaseException as error:
                leave_out_this_frame(error)
                raise

        return call

    return wrap


_given_asgi = _changing_argument(lambda application: functools.partial(serve_asgi, application))
_given_wsgi = _changing_argument(lambda application: functools.partial(serve_wsgi, application))


def _django_client(original: Application) -> Application:
    def call(handler: object, environ: Any) -> Any:
        if not are_requests_followed():
            return original(handler, environ)
        with _django_exchange(environ.get("REQUEST_METHOD")) as exchange:
            return _django_answer(exchange, original(handler, environ))

    return call


def _django_async_client(original: Application) -> Application:
    async def call(handler: object, scope: Any) -> Any:
        if not are_requests_followed():
            return await original(handler, scope)
        with _django_exchange(scope.get("method")) as exchange:
            return _django_answer(exchange, await original(handler, scope))

    return call


@contextmanager
def _django_exchange(method: object) -> Iterator[Exchange]:
    exchange = Exchange(method)
    try:
        yield exchange
    except BaseException:
        exchange.finish(failed=True)
        raise
    finally:
        exchange.pause()


def _django_answer(exchange: Exchange, response: Any) -> Any:
    """Django's test clients speak neither protocol: they return the response itself."""
    exchange.take_status(response.status_code)
    if not response.streaming:
        exchange.finish()
    elif getattr(response, "is_async", False):
        response._resource_closers.append(exchange.finish)
    else:
        response.streaming_content = Body(response.streaming_content, exchange)
    return response


# Applications, for the servers that are not patched.


def _asgi_application(original: Application) -> Application:
    async def call(self: object, scope: Any, receive: Any, send: Any) -> Any:  # servers look for `async`
        try:
            if is_unclaimed():
                return await serve_asgi(functools.partial(original, self), scope, receive, send)
            return await original(self, scope, receive, send)
        except BaseException as error:
            leave_out_this_frame(error)
            raise

    return call


def _wsgi_application(original: Application) -> Application:
    def call(self: object, environ: Any, start_response: Any) -> Any:
        try:
            if is_unclaimed():
                return serve_wsgi(functools.partial(original, self), environ, start_response)
            return original(self, environ, start_response)
        except BaseException as error:
            leave_out_this_frame(error)
            raise

    return call


# Routers. A name is built only from what the program has declared, and never from what a client has sent.


def _naming(name: Callable[..., None], *, is_after: bool = False) -> Patch:
    """Make a patch that gives `name` the exchange and the method's arguments, before the method or after."""

    def tell(args: tuple[Any, ...]) -> None:
        try:
            if are_requests_followed() and (exchange := current_exchange()):
                name(exchange, *args)
        except Exception as error:
            raise_if_interruption(error)
            warn_once("a request is named without its route", repr(error))

    def wrap(original: Application) -> Application:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                if not is_after:
                    tell(args)
                result = original(*args, **kwargs)
            except BaseException as error:
                leave_out_this_frame(error)
                raise
            if is_after:
                tell(args)
            return result

        return call

    return wrap


@_naming
def _starlette_route(exchange: Exchange, route: Any, scope: Any, *_: object) -> None:
    # FastAPI keeps the prefixes of included routers apart from the route.
    included = scope.get("fastapi", {}).get("effective_route_context")
    exchange.take_route((included if included and included.original_route is route else route).path_format)


@_naming
def _starlette_mount(exchange: Exchange, mount: Any, *_: object) -> None:
    exchange.enter_mount(mount.path_format.removesuffix("/{path}"))


@_naming
def _werkzeug_mount(exchange: Exchange, dispatcher: Any, environ: Any, *_: object) -> None:
    path = environ.get("PATH_INFO", "") + "/"
    if mounts := [mount for mount in dispatcher.mounts if path.startswith(mount + "/")]:
        exchange.enter_mount(max(mounts, key=len))


@_naming
def _flask_route(exchange: Exchange, *_: object) -> None:
    if rule := sys.modules["flask"].request.url_rule:
        exchange.take_route(rule.rule)


def _django_route(exchange: Exchange, handler: object, request: Any) -> None:
    exchange.take_route("/" + request.resolver_match.route.removeprefix("^").removesuffix("$"))


PATCHES: dict[str, dict[str, Patch | _Served]] = {
    "concurrent.futures.thread": {"ThreadPoolExecutor.submit": _changing_argument(carried)},
    "django.core.handlers.asgi": {"ASGIHandler.__call__": _asgi_application},
    "django.core.handlers.base": {"BaseHandler.resolve_request": _naming(_django_route, is_after=True)},
    "django.core.handlers.wsgi": {"WSGIHandler.__call__": _wsgi_application},
    "django.test.client": {
        "ClientHandler.__call__": _django_client,
        "AsyncClientHandler.__call__": _django_async_client,
    },
    "fastapi.routing": {"APIRoute.handle": _starlette_route},
    "flask.app": {"Flask.__call__": _wsgi_application, "Flask.full_dispatch_request": _flask_route},
    "gevent.pywsgi": {"WSGIHandler.application": _Served(serve_wsgi, "run_application")},
    "gunicorn.asgi.protocol": {"ASGIProtocol.app": _Served(serve_asgi, "_handle_http")},
    "gunicorn.workers.base": {"Worker.wsgi": _Served(serve_wsgi, "handle", "_handle")},
    "hypercorn.app_wrappers": {
        "ASGIWrapper.app": _Served(serve_asgi, "__call__"),
        "WSGIWrapper.app": _Served(serve_wsgi, "run_app"),
    },
    "starlette.applications": {"Starlette.__call__": _asgi_application},
    "starlette.routing": {"Route.handle": _starlette_route, "Mount.handle": _starlette_mount},
    "starlette.testclient": {"_TestClientTransport.app": _Served(serve_asgi, "run_app", "handle_request")},
    "waitress.server": {"BaseWSGIServer.application": _Served(serve_wsgi, "execute")},
    "werkzeug.middleware.dispatcher": {"DispatcherMiddleware.__call__": _werkzeug_mount},
    "werkzeug.serving": {"BaseWSGIServer.app": _Served(serve_wsgi, "run_wsgi")},
    "werkzeug.test": {"Client.application": _Served(serve_wsgi, "run_wsgi_app")},
    "wsgiref.handlers": {"BaseHandler.run": _given_wsgi},
}
for _client in "httpx", "httpx2":
    PATCHES[_client] = {
        "ASGITransport.app": _Served(serve_asgi, "handle_async_request"),
        "WSGITransport.app": _Served(serve_wsgi, "handle_request"),
    }
for _parser in "h11", "httptools", "zttp", "zttp_h2":
    PATCHES[f"uvicorn.protocols.http.{_parser}_impl"] = {"RequestResponseCycle.run_asgi": _given_asgi}

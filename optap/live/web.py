"""Makes an HTTP request to an ASGI or a WSGI application a request of optap's. It knows no framework.

A server always begins one. A framework does so only if no server has, so each is counted once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from instrument import Status, are_requests_followed, current_request, request
from optap.live.safeguards import leave_out_this_frame

Application = Callable[..., Any]

_METHODS = "GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "CONNECT", "TRACE", "QUERY"
_OTHER_METHOD = "HTTP"  # a client may send any word
_FIRST_SERVER_ERROR = 500
_BODIES = "http.response.body", "http.response.pathsend", "http.response.zerocopysend"
_EXCHANGE = "http_exchange"


class Exchange(request):
    """An HTTP request, from when it is made until `finish`."""

    def __init__(self, method: object) -> None:
        self._method = str(method) if method in _METHODS else _OTHER_METHOD
        self._mount = ""
        self.bytes_left = math.inf
        super().__init__(self._method)
        self.request = self.__enter__()
        vars(self.request)[_EXCHANGE] = self

    def enter_mount(self, template: str) -> None:
        """Note that the routes that follow lie under this one."""
        self._mount += template
        self.take_route("/{path}")

    def take_route(self, template: str) -> None:
        self.request.name = f"{self._method} {self._mount}{template}"
        self.note_trace()

    def take_status(self, status: object) -> None:
        """The status is a number, or WSGI's line. A later one replaces an earlier one, as it does in WSGI."""
        if isinstance(status, str) and status[:3].isdecimal():
            status = int(status[:3])
        if not self.request.duration_ns:
            has_failed = isinstance(status, int) and status >= _FIRST_SERVER_ERROR
            self.request.status = Status.ERROR if has_failed else Status.OK
            self.note_trace()

    def take_headers(self, headers: object) -> None:
        """Note a WSGI response's length, since a test client may never ask for what follows the last byte."""
        for header in headers if type(headers) is list else ():
            match header:
                case (str(name), str(value)) if name.lower() == "content-length" and value.isdecimal():
                    self.bytes_left = float(value)

    def finish(self, *, failed: bool = False) -> None:
        """End the request. Later calls do nothing."""
        vars(self.request).pop(_EXCHANGE, None)
        self.request.end(failed=failed)


def current_exchange() -> Exchange | None:
    """Return the HTTP request that the caller is serving."""
    found = current_request()
    while found and _EXCHANGE not in vars(found):
        found = found.outer
    return vars(found).get(_EXCHANGE) if found else None


def is_unclaimed() -> bool:
    """Say whether a framework must begin the request itself."""
    return are_requests_followed() and not current_exchange()


async def serve_asgi(application: Application, scope: Any, receive: Any, send: Any) -> Any:
    """Call an ASGI 3 application. The request ends with its last byte, which may be before that returns."""
    exchange = Exchange(scope.get("method")) if scope.get("type") == "http" else None
    try:
        return await application(scope, receive, _sender(exchange, send) if exchange else send)
    except BaseException as error:
        if exchange:
            exchange.finish(failed=True)
        leave_out_this_frame(error)
        raise
    finally:
        if exchange:
            exchange.pause()
            exchange.finish()


def _sender(exchange: Exchange, send: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[Any]]:
    async def send_and_note(message: Any) -> Any:
        try:
            result = await send(message)
        except BaseException as error:
            leave_out_this_frame(error)
            raise
        kind = message.get("type") if isinstance(message, dict | Mapping) else None
        if kind == "http.response.start":
            exchange.take_status(message.get("status"))
        elif kind in _BODIES and not message.get("more_body"):
            exchange.finish()
        return result

    return send_and_note


def serve_wsgi(application: Application, environ: Any, start_response: Any) -> Any:
    """Call a WSGI application. The request ends when its body has been read or closed."""

    def start_and_note(status: Any, *args: Any, **kwargs: Any) -> Any:
        exchange.take_status(status)
        exchange.take_headers(args[0] if args else ())
        try:
            return start_response(status, *args, **kwargs)
        except BaseException as error:
            leave_out_this_frame(error)
            raise

    exchange = Exchange(environ.get("REQUEST_METHOD"))
    try:
        body = application(environ, start_and_note)
    except BaseException as error:
        exchange.finish(failed=True)
        leave_out_this_frame(error)
        raise
    finally:
        exchange.pause()
    file_wrapper = environ.get("wsgi.file_wrapper")
    if isinstance(file_wrapper, type):
        is_file = isinstance(body, file_wrapper)
    else:  # uWSGI's is a function, which returns the file itself
        is_file = file_wrapper is not None and hasattr(body, "fileno")
    # Servers know these by their type, and no code of the application's runs while they are sent.
    if type(body) in (list, tuple) or is_file or not hasattr(body, "__iter__"):
        exchange.finish()
        return body
    return (_SizedBody if hasattr(body, "__len__") else Body)(body, exchange)


class Body:
    """Stands for a WSGI response's body, and makes each of its pieces inside the request."""

    def __init__(self, body: Iterable[bytes], exchange: Exchange) -> None:
        self._body, self._exchange = body, exchange
        self._pieces: Iterator[bytes] | None = None

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self).get("_body"), name)
        return functools.partial(self._close, value) if name == "close" else value

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        exchange = self._exchange
        try:
            exchange.resume()
            if self._pieces is None:
                self._pieces = iter(self._body)
            piece = next(self._pieces)
            exchange.bytes_left -= len(piece) if type(piece) is bytes else 0
            if exchange.bytes_left <= 0:
                exchange.finish()
            return piece
        except BaseException as error:
            exchange.finish(failed=not isinstance(error, StopIteration))
            leave_out_this_frame(error)
            raise
        finally:
            exchange.pause()

    def __del__(self) -> None:
        self._exchange.finish()  # a test client may neither read nor close it

    def _close(self, close: Callable[[], object]) -> object:
        self._exchange.finish()  # first, since frameworks run their background work there
        try:
            return close()
        except BaseException as error:
            leave_out_this_frame(error)
            raise


class _SizedBody(Body):
    """A server sets Content-Length itself for a body of one piece."""

    def __len__(self) -> int:
        return len(self._body)  # type: ignore[arg-type]

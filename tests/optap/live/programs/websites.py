"""The same small site in each framework, under each server and test client. It prints what clients get.

No model exists, and numpy is not imported, until the first request for an item.
"""

import asyncio
import contextvars
import functools
import io
import logging
import socket
import sys
import threading
import time
import traceback
import types
import warnings
import wsgiref.simple_server
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import django.conf
import django.core.asgi
import django.core.servers.basehttp
import django.core.wsgi
import django.http
import django.test
import django.urls
import fastapi
import fastapi.testclient
import flask
import httpx
import starlette.applications
import starlette.responses
import starlette.routing
import uvicorn
import werkzeug.serving
from werkzeug.middleware.dispatcher import DispatcherMiddleware

PAUSE_S = 0.02
ASKED = ("GET", "/shop/items/secret?q=secret"), ("GET", "/stream"), ("POST", "/broken"), ("SECRET", "/secret")
OWN = contextvars.ContextVar("own", default="unset")
pool = ThreadPoolExecutor(1)
logging.disable()


@functools.cache
def model():
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter("model.tflite", num_threads=1)
    interpreter.allocate_tensors()
    return interpreter


def infer():
    model().invoke()
    return OWN.get()


def item():
    OWN.set("set")
    return f"{infer()} {pool.submit(infer).result()}"


def pieces():
    yield b"first"
    time.sleep(PAUSE_S)
    yield infer().encode()[:0] + b" last"


def broken(*_):
    raise KeyError("broken")


def fastapi_site():
    site, shop, items = fastapi.FastAPI(), fastapi.FastAPI(), fastapi.APIRouter()

    @items.get("/{id}")
    async def get_item(id: str):
        OWN.set("set")
        return await asyncio.to_thread(infer), await asyncio.get_running_loop().run_in_executor(None, infer)

    @site.get("/later")
    def later(tasks: fastapi.BackgroundTasks):
        tasks.add_task(lambda: (infer(), time.sleep(10 * PAUSE_S)))
        return infer()

    @site.websocket("/socket")
    async def echo(socket: fastapi.WebSocket):
        await socket.accept()
        await socket.send_text("open")
        await socket.close()

    site.get("/stream")(lambda: starlette.responses.StreamingResponse(pieces()))
    site.post("/broken")(lambda: broken())
    shop.include_router(items, prefix="/items")
    site.mount("/shop", shop)
    return site


def starlette_site():
    route, responses = starlette.routing.Route, starlette.responses
    items = route("/items/{id:str}", lambda _: responses.PlainTextResponse(item()))
    return starlette.applications.Starlette(
        routes=[
            starlette.routing.Mount("/shop", routes=[items]),
            route("/stream", lambda _: responses.StreamingResponse(pieces())),
            route("/broken", broken, methods=["POST"]),
        ]
    )


def flask_site():
    site, shop, items = flask.Flask("site"), flask.Flask("shop"), flask.Blueprint("items", "items")
    items.add_url_rule("/<id>", "item", lambda id: item())
    shop.register_blueprint(items, url_prefix="/items")
    site.add_url_rule("/stream", view_func=pieces)
    site.add_url_rule("/broken", view_func=broken, methods=["POST"])
    site.wsgi_app = DispatcherMiddleware(site.wsgi_app, {"/shop": shop})
    return site


def configure_django():
    path, urls = django.urls.path, types.ModuleType("urls")
    items = [path("items/<id>", lambda _, id: django.http.HttpResponse(item()))]
    urls.urlpatterns = [
        path("shop/", django.urls.include(items)),
        path("stream", lambda _: django.http.StreamingHttpResponse(pieces())),
        path("broken", broken),
    ]
    django.conf.settings.configure(ROOT_URLCONF=urls, ALLOWED_HOSTS=["*"], SECRET_KEY="made up")
    django.setup()


def bare_wsgi(environ, start_response):
    path = environ["PATH_INFO"]
    body = [item().encode()] if "items" in path else pieces() if "stream" in path else None
    if "broken" in path:
        broken()
    start_response("200 OK", [])
    return body or environ.get("wsgi.file_wrapper", lambda file: file)(io.BytesIO(b"a file"))


async def bare_asgi(scope, receive, send):
    path = scope.get("path", "broken")
    body = [item().encode()] if "items" in path else pieces() if "stream" in path else []
    if "broken" in path:
        broken()
    await send({"type": "http.response.start", "status": 200, "headers": []})
    for piece in body:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body"})


def over_http(port):
    def ask(method, path):
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request(method, path)
        response = connection.getresponse()
        answer = response.status, response.getheader("Content-Length"), response.read()[:30]
        connection.close()
        return answer

    return ask


def in_thread(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def under_uvicorn(site):
    listener = socket.create_server(("127.0.0.1", 0))
    in_thread(uvicorn.Server(uvicorn.Config(site, log_config=None, http="h11")).run, [listener])
    return over_http(listener.getsockname()[1])


def under_hypercorn(site):
    import hypercorn.asyncio

    listener, config = socket.create_server(("127.0.0.1", 0)), hypercorn.Config()
    port, config.bind = listener.getsockname()[1], f"fd://{listener.detach()}"
    in_thread(asyncio.run, hypercorn.asyncio.serve(site, config, shutdown_trigger=asyncio.Future))
    return over_http(port)


def under_waitress(site):
    import waitress

    server = waitress.create_server(site, host="127.0.0.1", port=0, threads=1)
    in_thread(server.run)
    return over_http(server.effective_port)


def under(server):
    server.RequestHandlerClass.log_message = lambda *_: None
    server.RequestHandlerClass.get_stderr = lambda _: io.StringIO()
    in_thread(server.serve_forever)
    return over_http(server.server_port)


def under_django(site):
    servers = django.core.servers.basehttp
    return under(
        wsgiref.simple_server.make_server(
            "127.0.0.1", 0, site, servers.WSGIServer, servers.WSGIRequestHandler
        )
    )


def through(client):
    def ask(method, path):
        try:
            response = client(method, path)
        except KeyError as error:
            return [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        return response.status_code, getattr(response, "text", None)

    return ask


def through_django(method, path):
    response = django.test.Client(raise_request_exception=False).generic(method, path)
    return response.status_code, response.getvalue()[:30]


def directly(site):
    """As a server does that optap does not know."""

    def ask(method, path):
        environ = werkzeug.test.create_environ(path, method=method)
        body, status, _ = werkzeug.test.run_wsgi_app(site, environ, buffered=True)
        return status, b"".join(body)[:30]

    return ask


def main():
    warnings.simplefilter("ignore")
    configure_django()
    api, site, django_wsgi = fastapi_site(), flask_site(), django.core.wsgi.get_wsgi_application()
    wsgi_client = httpx.Client(transport=httpx.WSGITransport(bare_wsgi), base_url="http://site")
    api_client = fastapi.testclient.TestClient(api)
    ways = {
        "fastapi uvicorn": under_uvicorn(api),
        "fastapi client": through(api_client.request),
        "starlette hypercorn": under_hypercorn(starlette_site()),
        "flask werkzeug": under(werkzeug.serving.make_server("127.0.0.1", 0, site)),
        "flask waitress": under_waitress(site),
        "flask client": through(lambda method, path: site.test_client().open(path, method=method)),
        "flask directly": directly(site),
        "django runserver": under_django(django_wsgi),
        "django uvicorn": under_uvicorn(django.core.asgi.get_asgi_application()),
        "django client": through_django,
        "bare uvicorn": under_uvicorn(bare_asgi),
        "bare hypercorn": under_hypercorn(bare_asgi),
        "bare wsgiref": under(wsgiref.simple_server.make_server("127.0.0.1", 0, bare_wsgi)),
        "bare waitress": under_waitress(bare_wsgi),
        "bare httpx": through(wsgi_client.request),
    }
    print("early", ways["flask client"]("GET", "/secret")[0], "numpy" in sys.modules)
    for name, ask in ways.items():
        print(name, [ask(*asked) for asked in ASKED], sep=": ")
    with api_client, api_client.websocket_connect("/socket") as connection:
        print("end", connection.receive_text(), api_client.get("/later").text)
    sys.exit(7)


if __name__ == "__main__":
    main()

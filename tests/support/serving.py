"""A server on a loopback port of the test's own, and clients for it."""

import contextlib
import http.client
import json
import threading
import time
from urllib.parse import urlsplit

import openai

from rushlight.server.admission import Admission
from rushlight.server.app import http_server
from rushlight.server.catalog import Catalog
from rushlight.server.listening import reserve, url_of

HELLO = [{"role": "user", "content": "Hello"}]
PATIENCE = 60


def connect(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=PATIENCE, http_client=direct)


@contextlib.contextmanager
def serving(models, device, *, most_waiting=32, split_reasoning=False, **admission):
    """Gives an `openai` client, with the server as its `server`. A lone model is named tiny/model."""
    catalog = Catalog(models if isinstance(models, dict) else {"tiny/model": models}, device, split_reasoning)
    server = http_server(catalog, Admission(**admission), most_waiting)
    with reserve("127.0.0.1", 0) as listener:
        listener.listen()
        client = connect(url_of(listener))
        client.server = server
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def send(client, method, path, body=None, headers=None):
    """A request that the client would not make. Returns its connection."""
    connection = http.client.HTTPConnection(urlsplit(str(client.base_url)).netloc, timeout=PATIENCE)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
    return connection


def reply_to(connection):
    """The response, with its body as `text`, and as `json` if it is that."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        response.text = response.read().decode()
    if response.getheader("content-type") == "application/json":
        response.json = json.loads(response.text)
    return response


def fetch(*request):
    return reply_to(send(*request))


def checked(reply):
    """The client builds its objects without validating them. This does validate."""
    return type(reply).model_validate(reply.to_dict(), strict=True)


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)

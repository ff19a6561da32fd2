"""`rushlight serve`."""

from __future__ import annotations

import ipaddress
import logging
import re
import sys
from typing import Annotated

import typer

from rushlight.cli import options
from rushlight.cli.catalog import Models, SplitReasoning, open_catalog, require_server_libraries
from rushlight.core.errors import InputError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+")


def serve(
    command: typer.Context,
    model: Models,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="RUSHLIGHT_API_KEY", help="A key that clients must send."),
    ] = None,
    max_queue: Annotated[int, typer.Option(metavar="N", min=0, help="The most requests that may wait.")] = 64,
    max_body: Annotated[
        int | None,
        typer.Option(metavar="BYTES", min=1, help="The largest request. By default 2 MiB, or 25 for audio."),
    ] = None,
    cors: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="A site whose pages may call, or *. Repeatable."),
    ] = None,
    split_reasoning: SplitReasoning = False,
    data: options.Data = None,
    tokenizer: options.Tokenizer = None,
    parallel: options.Parallel = None,
    revision: options.Revision = None,
    lora: options.Lora = None,
    weights: options.Weights = None,
    context: options.Context = None,
    kv_cache: options.KvCache = "f16",
    precision: options.Precision = "f32",
    adapter: options.Adapter = None,
    profile: options.Profile = "native",
    library: options.Library = None,
) -> None:
    """Serve models through OpenAI's HTTP API."""
    require_server_libraries()
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise InputError("--api-key must be ASCII, with no spaces, and not empty")
    origins = [origin.lower().removesuffix("/") for origin in cors or ()]
    if not all(map(_ORIGIN.fullmatch, origins)):
        raise InputError("--cors takes a scheme and a host with no path, as in https://example.com, or *")
    from rushlight.server.admission import Admission
    from rushlight.server.app import http_server
    from rushlight.server.listening import reserve, url_of
    from rushlight.server.refusals import LOG

    with reserve(host, port) as listener, open_catalog(command.params, adapter) as catalog:
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            print("rushlight: anyone who can reach this machine can use it; set --api-key", file=sys.stderr)
        elif api_key is None and "*" in origins:
            print("rushlight: any site that you visit can use it; set --api-key", file=sys.stderr)
        LOG.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
        LOG.setLevel(logging.INFO)
        server = http_server(catalog, Admission(api_key, max_body, origins), max_queue)
        catalog.warm_up()
        listener.listen()
        print(f"Serving {', '.join(catalog.served)} at {url_of(listener)}", flush=True)
        server.run([listener])

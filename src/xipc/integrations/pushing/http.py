"""Calling an engine's HTTP server."""

import json
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from xipc.backend.errors import PeerLostError, RequestFailedError
from xipc.sharing.protocol.messages import printable


class Server:
    """`missing` is the advice for a route that the server lacks."""

    def __init__(self, url: str, timeout: float, api_key: str | None, missing: str) -> None:
        if urlsplit(url).scheme not in ("http", "https"):
            raise ValueError(f"expected an address such as 'http://127.0.0.1:8000', not {url!r}")
        self.url, self._timeout, self._missing = (
            url.rstrip("/").removesuffix("/v1"),
            timeout,
            missing,
        )
        self._headers = {"Content-Type": "application/json"}
        if api_key is not None:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._opener = build_opener(ProxyHandler({}))  # the engine is on this machine

    def get(self, route: str) -> Any:
        return self._call(route, None)

    def post(self, route: str, **body: object) -> Any:
        return self._call(route, json.dumps(body).encode())

    def _call(self, route: str, body: bytes | None) -> Any:
        request = Request(where := f"{self.url}/{route}", body, self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                return json.load(response)
        except HTTPError as error:
            with error:
                why = printable(error.read().decode(errors="replace"), 2000)
            why = self._missing if error.code == 404 else why
            raise RequestFailedError(f"{where} answered {error.code}: {why}") from None
        except (OSError, HTTPException) as error:
            raise PeerLostError(f"{where} gave no answer: {error}") from None

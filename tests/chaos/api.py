"""Requests to `muster serve`."""

import contextlib
import http.client
import json
from dataclasses import dataclass
from typing import Any

from .proxy import HOST
from .wait import PATIENCE

# In place of a status, when the server is being replaced or has died.
NO_RESPONSE = 0


@dataclass
class Response:
    status: int
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


def request(port: int | None, method: str, path: str, body: str | None = None, key: str | None = None) -> Response:
    """`body` is JSON text, and `key` an idempotency key."""
    if port is None:
        return Response(NO_RESPONSE, "the server does not listen yet")
    headers = {"Content-Type": "application/json"} | ({"Idempotency-Key": key} if key else {})
    try:
        with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=PATIENCE)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return Response(response.status, response.read().decode())
    except (OSError, http.client.HTTPException) as error:
        return Response(NO_RESPONSE, str(error))

"""Requests to the HTTP API of a worker process."""

import json
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen


def request_json(worker, path, body=None, method=None, **headers):
    """POST `body`, or GET if it is None, unless `method` is set. Return the status and the decoded response."""
    data = None if body is None else json.dumps(body).encode()
    try:
        with urlopen(Request(worker.url + path, data, headers, method=method)) as response:
            return response.status, json.load(response)
    except HTTPError as error:
        return error.code, json.load(error)


def get_recommendations(worker, **parameters):
    status, response = request_json(worker, f"/v1/recommendations?{urlencode(parameters, doseq=True)}")
    assert status == 200, response
    return response

"""For gunicorn: each request is a greenlet."""

import json

from classifier import Classifier

classifier = Classifier()


def application(environ, start_response):
    environ["wsgi.input"].read()
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(classifier()).encode()]

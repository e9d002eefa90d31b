"""moto's S3, with a record of its requests, a delay, and replies that fail."""

import logging
import os
import re
import secrets
import threading
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import boto3
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

SECRET = "dummy-secret-4711"


class Store:
    def __init__(self):
        self._app, self.bucket = create_backend_app("s3"), f"b{secrets.token_hex(6)}"
        self.requests, self.delay, self.endpoint = [], 0.0, ""
        self.failure = lambda path: None
        """Gives a status line for a request that is to fail."""

    def __call__(self, request, respond):
        path = request["PATH_INFO"]
        self.requests.append((request["REQUEST_METHOD"], path))
        time.sleep(self.delay)
        if status := self.failure(path):
            respond(status, [("Content-Length", "0")])
            return []
        return self._app(request, respond)

    @cached_property
    def client(self):
        client = boto3.client("s3", endpoint_url=self.endpoint)
        client.create_bucket(Bucket=self.bucket)
        return client

    def url(self, name):
        assert self.client
        return f"s3://{self.bucket}/{name}"

    def upload(self, folder):
        """Returns its URL. It is public, so that it can be read over HTTP too."""
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            key = path.relative_to(Path(folder).parent).as_posix()
            self.client.put_object(Bucket=self.bucket, Key=key, Body=path.read_bytes(), ACL="public-read")
        self.requests.clear()
        return self.url(Path(folder).name)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        return {each["Key"] for page in pages for each in page.get("Contents", ())}

    def objects(self, prefix=""):
        """Their bytes, by the rest of their names."""
        replies = {key: self.client.get_object(Bucket=self.bucket, Key=key) for key in self.keys(prefix)}
        return {key.removeprefix(prefix): reply["Body"].read() for key, reply in replies.items()}

    def remove(self, prefix):
        for key in self.keys(prefix):
            self.client.delete_object(Bucket=self.bucket, Key=key)

    def on_the_web(self, url):
        return url.replace("s3:/", self.endpoint)

    def chunk_requests(self):
        return [path for _, path in self.requests if is_chunk(path)]


def is_chunk(path):
    return re.search(r"\d+[./]\d+$", path) is not None


@contextmanager
def serving(set_variable):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, store := Store(), threaded=True)
    store.endpoint = f"http://127.0.0.1:{server.port}"
    variables = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": store.endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_S3_ENDPOINT_URL": store.endpoint,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        set_variable(name, value)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield store
    finally:
        server.shutdown()
        server.server_close()

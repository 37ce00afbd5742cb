"""An S3 server. Every client gets dummy credentials and its address, and may look nowhere else."""

import atexit
import contextlib
import functools
import os
import secrets
import subprocess
import tempfile
import time
from datetime import timedelta
from unittest import mock

import urllib3

from tests.support.remotes.base import Remote, free_port, program, wait_for_port

USER, SECRET = "dummyuser", "dummysecret"
CLIENT_ENV = {
    "AWS_ACCESS_KEY_ID": USER,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}
_SERVER_ENV = {
    "MINIO_ROOT_USER": USER,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "MINIO_SCANNER_SPEED": "slowest",
}


@contextlib.contextmanager
def dummy_credentials():
    with mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(CLIENT_ENV)
        yield


class _Server:
    """It takes seconds to start, so one serves all the tests of a process."""

    def __init__(self, binary):
        import botocore.session

        self._binary, self.port, self.process = binary, free_port(), None
        self._folder = tempfile.TemporaryDirectory(prefix="ucm-minio-", dir="/dev/shm")
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.client = botocore.session.get_session().create_client("s3", endpoint_url=self.endpoint)
        atexit.register(self.stop)

    def start(self):
        if self.process and self.process.poll() is None:
            return
        folder = self._folder.name
        argv = [self._binary, "server", f"{folder}/data", "--address", f"127.0.0.1:{self.port}"]
        argv += ["--certs-dir", f"{folder}/certs", "--quiet"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(argv, env=_SERVER_ENV | {"HOME": folder}, **quiet)
        wait_for_port(self.process, self.port)
        while urllib3.request("GET", f"{self.endpoint}/minio/health/cluster").status != 200:
            time.sleep(0.05)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()


_shared_server = functools.cache(_Server)


class Minio(Remote):
    """A bucket of its own, which keeps its objects over a restart."""

    PREFIX = "some prefix/ucm-v1/"

    def __init__(self, size_bytes=128 << 20):
        super().__init__(size_bytes)
        self._binary = program("minio", "`make test` installs it if micromamba is there")

    def prepare(self):
        self.cleanup.enter_context(dummy_credentials())
        self._server = server = _shared_server(self._binary)
        self.client, self.port, self.bucket = server.client, server.port, secrets.token_hex(8)
        self.url = f"s3://{self.bucket}/some%20prefix?endpoint={server.endpoint}"
        server.start()
        self.client.create_bucket(Bucket=self.bucket)

    def __exit__(self, *_):
        with self.cleanup:
            if self.processes:
                self.lose(self.names())

    def start(self):
        self._server.start()
        self.processes = (self._server.process,)

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(**self._place(Prefix=""))
        listed = (each for page in pages for each in page.get("Contents", ()))
        return {each["Key"].removeprefix(self.PREFIX) for each in listed}

    def get(self, name):
        return self.client.get_object(**self._place(Key=name))["Body"].read()

    def set(self, name, value):
        self.client.put_object(**self._place(Key=name), Body=value)

    def lose(self, names):
        keys = [{"Key": self.PREFIX + name} for name in names]
        for at in range(0, len(keys), 1000):
            self.client.delete_objects(Bucket=self.bucket, Delete={"Objects": keys[at : at + 1000]})

    def age(self, seconds):
        """MinIO takes an object's time from a header that is meant for replication."""
        for name in self.names():
            found = self.client.get_object(**self._place(Key=name))
            modified = (found["LastModified"] - timedelta(seconds=seconds)).isoformat()

            def backdate(request, modified=modified, **_):
                request.headers["X-Minio-Source-Mtime"] = modified

            self.client.meta.events.register("before-sign.s3.PutObject", backdate)
            try:
                self.client.put_object(**self._place(Key=name), Body=found["Body"].read())
            finally:
                self.client.meta.events.unregister("before-sign.s3.PutObject", backdate)

    def _place(self, **names):
        return {"Bucket": self.bucket} | {key: self.PREFIX + name for key, name in names.items()}

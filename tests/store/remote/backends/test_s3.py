"""S3, where every request counts."""

import http.client
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from tests.support.remotes import open_remote
from tests.support.remotes.client import SIZE, Client, new_names
from tests.support.remotes.hosts import KEYS, is_healthy, object_names, publish_in_steps, stage_all
from tests.support.remotes.minio import SECRET, USER, dummy_credentials
from tests.support.remotes.relay import Relay
from tests.support.stores import FORMAT, MIB, chain, eventually, put, restore
from ucm.store import Need, PageFormat, StoreError, TierCounts
from ucm.store.remote import parse_url, probe
from ucm.store.remote.backends import BackendOptions, Read, RemoteError, Written, s3
from ucm.store.remote.backends.base import ObjectError


@pytest.fixture
def bucket():
    with open_remote("s3") as opened:
        yield opened


@pytest.fixture
def relay(bucket):
    with Relay(bucket.port) as opened:
        opened.url = opened.in_front_of(bucket)
        yield opened


def take_page_requests(relay):
    """Their methods. Listings and the note of clearings depend on time, and not on requests."""
    requests, relay.requests = relay.requests, []
    return [method for method, path in requests if "/ucm-v1/" in path]


@pytest.mark.parametrize("tp", [2, pytest.param(8, marks=pytest.mark.long)])
def test_32k_tokens_take_few_requests_over_all_ranks_of_a_host(relay, new_host, tp):
    fmt, keys = PageFormat("kv", 1000, parts=8), chain("a", 512)

    def host():
        first = new_host(relay, [fmt], host_size=64 * MIB)
        ranks = [first, *(new_host(relay, [fmt], beside=first) for _ in range(tp - 1))]
        return [
            r.shelf("ns", fmt, range(i * 8 // tp, (i + 1) * 8 // tp)) for i, r in enumerate(ranks)
        ]

    def prefill(shelf):
        for at in range(0, 512, 32):
            put(shelf, keys[at : at + 32], keys[at - 1] if at else None)

    def stage(shelf, keys=keys):
        return stage_all(shelf.store, keys, [Need(shelf)])

    with ThreadPoolExecutor(tp) as ranks:
        list(ranks.map(prefill, writers := host()))
        assert all(shelf.store.flush(120) for shelf in writers)
        assert 0 < len(take_page_requests(relay)) <= 40
        readers = host()
        stagings = [shelf.store.stage(keys, [Need(shelf)], 120) for shelf in readers]
        for staging in stagings:
            staging.wait()
        assert restore(readers[0].whole, keys)[0] == TierCounts(remote=512)
        for staging in stagings:
            assert staging.staged_pages == 512
            staging.release()
        assert readers[0].store.flush(60)
        assert 0 < len(take_page_requests(relay)) <= max(40, 10 * tp)  # Each rank asks.
        assert set(ranks.map(lambda shelf: stage(shelf, chain("b", 512)), readers)) == {(0, 0, "")}
        assert 1 <= len(take_page_requests(relay)) <= tp
    whole = new_host(relay, [fmt], host_size=64 * MIB).shelf("ns", fmt)
    assert stage(whole, keys[:100] + chain("b", 412)) == (100, 100, "")


def test_throttling_is_retried_and_then_costs_only_those_pages(relay, new_host):
    body = b"<Error><Code>SlowDown</Code></Error>"
    slow_down = b"HTTP/1.1 503 Slow Down\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    shelf = publish_in_steps(new_host(relay), KEYS, 20)
    ids = [name[:32] for name in object_names(shelf, KEYS)[::2]]
    left = {ids[20]: 2, ids[40]: 1000}

    def throttle(method, path):
        page = path.rpartition("/")[2][:32]
        left[page] = left.get(page, 0) - 1
        return slow_down if left[page] >= 0 else None

    relay.answer, store = throttle, new_host(relay)
    assert stage_all(store, KEYS, [Need(store.shelf("ns", FORMAT))])[1] == 40
    assert is_healthy(store)
    assert 2 < 1000 - left[ids[40]] < 8


def error_reply(status, code):
    body = f"<Error><Code>{code}</Code></Error>"
    head = f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def delete_all(backend):
    """Returns how many listings it took."""
    listings, cursor = 0, None
    while cursor or not listings:
        listed, cursor = backend.scan(cursor)
        assert backend.delete([each.name for each in listed]) == 0
        listings += 1
    return listings


def versions(bucket):
    reply = bucket.client.list_object_versions(Bucket=bucket.bucket)
    return [each["Key"] for each in reply.get("Versions", []) + reply.get("DeleteMarkers", [])]


def set_versioning(bucket, status):
    configuration = {"Status": status}
    bucket.client.put_bucket_versioning(Bucket=bucket.bucket, VersioningConfiguration=configuration)


def test_listings_are_paged_and_the_cap_holds_beyond_one_listing(bucket, monkeypatch):
    for module in (s3, s3.bucket):
        monkeypatch.setattr(module, "LISTED_OBJECTS", 50)
    client = Client(bucket.url, cap=200 * 100)
    bucket.client.put_object(Bucket=bucket.bucket, Key=f"{bucket.PREFIX}notes.txt", Body=b"")
    assert len(client.fill(500, size=100, batch=4)) == 500
    assert 100 < len(bucket.names()) < 240
    assert delete_all(client.backend) > 2
    assert bucket.names() == {"notes.txt"}


def test_a_deletion_has_the_checksum_that_older_stores_need(relay, bucket):
    client, heads = Client(relay.url), []
    names = client.fill(2)
    relay.watch = heads.append
    assert client.backend.delete(names) == 0
    assert not bucket.names()  # MinIO verifies the checksum
    assert [b"\r\nContent-MD5: " in head for head in heads] == [True]


def test_a_bucket_that_cannot_be_swept_stops_at_its_cap_and_says_why(relay, bucket):
    relay.answer = lambda method, path: method == "POST" and error_reply(403, "AccessDenied")
    client = Client(relay.url, cap=16 * SIZE)
    kept = client.fill(24)
    assert len(kept) == len(bucket.names()) == 16
    written = client.put(new_names(1)[0])
    assert written.refused and "may not call DeleteObjects" in written.reason
    assert client.get(kept[0]) == Read.DONE
    relay.answer = lambda method, path: None
    assert len(client.fill(4)) == 4


@pytest.mark.parametrize("status", ["Enabled", "Suspended"])
def test_old_versions_count_for_the_cap_and_are_deleted(bucket, status):
    before = Client(bucket.url)
    [unversioned] = before.fill(1)
    set_versioning(bucket, "Enabled")
    hidden, *_ = Client(bucket.url).fill(4)
    bucket.lose([hidden])  # as earlier releases deleted
    set_versioning(bucket, status)
    assert before.backend.delete([unversioned]) == 0
    assert len([key for key in versions(bucket) if "/ucm-v1/" in key]) == 5

    client = Client(bucket.url, cap=16 * SIZE, ttl_s=80)
    assert client.backend.usage().used_bytes == 4 * SIZE
    *_, last = client.fill(24)
    client.backend._renew(last)
    client.backend.save_note(b"one"), client.backend.save_note(b"two")
    assert len(set(versions(bucket))) == len(versions(bucket)) <= 16 + 2
    bucket.lose([last])
    delete_all(Client(bucket.url).backend)
    assert not [key for key in versions(bucket) if "/ucm-v1/" in key]


def with_policy(bucket, monkeypatch, without=()):
    """From now on, ucm has only the rights that the manual lists."""
    import botocore.session

    listing = ["s3:ListBucket", "s3:ListBucketVersions"]
    objects = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:DeleteObjectVersion"]
    arn = f"arn:aws:s3:::{bucket.bucket}"
    statements = [
        {"Effect": "Allow", "Action": [a for a in actions if a not in without], "Resource": where}
        for actions, where in [(listing, arn), (objects, f"{arn}/some prefix/ucm-*")]
    ]
    statements += [{"Effect": "Deny", "Action": a, "Resource": [arn, f"{arn}/*"]} for a in without]
    sts = botocore.session.get_session().create_client(
        "sts", endpoint_url=bucket.client.meta.endpoint_url
    )
    keys = sts.assume_role(
        RoleArn="arn:minio:iam:::role/none",
        RoleSessionName="ucm",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": statements}),
    )["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])


def test_the_manuals_policy_is_enough(bucket, monkeypatch):
    set_versioning(bucket, "Enabled")
    with_policy(bucket, monkeypatch)
    client = Client(bucket.url, cap=8 * SIZE)
    names = client.fill(12)
    assert len(names) == 12 and client.get(names[-1]) == Read.DONE
    delete_all(client.backend)
    assert versions(bucket) == ["some prefix/ucm-v1-records/terms"]


def test_without_the_rights_to_versions_a_deletion_fails(bucket, relay, monkeypatch):
    set_versioning(bucket, "Enabled")
    names = Client(bucket.url).fill(2)
    with_policy(bucket, monkeypatch, without=["s3:DeleteObjectVersion"])
    assert Client(bucket.url).backend.delete(names) == 2
    # MinIO lets anyone list versions who may list objects, and AWS does not.
    relay.answer = lambda method, path: "?versions" in path and error_reply(403, "AccessDenied")
    client = Client(relay.url)
    with pytest.raises(RemoteError, match="may not call ListObjectVersions"):
        client.backend.delete(names)
    assert "ListObjectVersions" in client.put(new_names(1)[0]).reason


@pytest.mark.parametrize("is_direct", [True, False])
def test_a_range_is_one_request_and_the_first_write_wins(relay, bucket, is_direct):
    client = Client(relay.url, ttl_s=3600)
    client.backend._bucket._is_direct = is_direct
    name, absent = (name.replace("-0", "-6") for name in new_names(2))
    assert (client.put(name, 1000), client.put(name, 2000)) == (Written(1), Written())
    take_page_requests(relay)
    buffer = memoryview(bytearray(1000))
    with client.backend.open_range(name, 100, 5000) as stream:
        assert (stream.readinto(buffer[:50]), stream.readinto(buffer[50:])) == (50, 850)
    assert buffer[:900] == client.memory[100:1000]
    with client.backend.open_range(absent, 0, 10) as stream:
        assert stream is None
    assert take_page_requests(relay) == ["GET"] * 2
    bucket.age(7200)
    with client.backend.open_range(name, 0, 10) as stream:
        assert stream is None
    assert client.put(name, 2000).stored and client.backend.sizes([name, absent]) == [2000, 0]


@pytest.mark.parametrize(
    ("status", "code"),
    [(429, "TooManyRequests"), (400, "KMS.ThrottlingException"), (403, "InvalidObjectState")],
)
def test_an_answer_about_one_object_costs_only_that_one(relay, monkeypatch, status, code):
    monkeypatch.setattr(s3.bucket, "_PAUSES_S", (0, 0))
    client = Client(relay.url)
    bad, good = client.fill(2)
    relay.answer = lambda method, path: (
        method == "GET" and bad in path and error_reply(status, code)
    )
    assert client.backend.read([bad, good], [SIZE] * 2, SIZE) == [Read.FAILED, Read.DONE]
    with pytest.raises(ObjectError, match=code), client.backend.open_range(bad, 0, SIZE):
        pass
    relay.answer = lambda method, path: error_reply(status, code)
    with pytest.raises(RemoteError, match=code) as raised:
        client.get(good)
    assert not isinstance(raised.value, ObjectError)


def test_a_late_answer_is_asked_for_again(relay):
    [name] = Client(relay.url).fill(1)
    client, late, done = Client(relay.url, stall_s=0.9), [name], threading.Event()
    relay.answer = lambda method, path: late and late.pop() and done.wait(60) and None
    try:
        assert client.get(name) == Read.DONE and not late
    finally:
        done.set()


def test_a_private_authority_serves_reads_too(relay, monkeypatch, tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    relay.serve_tls(tmp_path / "certificate.pem", tmp_path / "key.pem")
    url = relay.url.replace("http://", "https://")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    with pytest.raises(RemoteError, match="certificate verify failed"):
        Client(url)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "certificate.pem"))
    client = Client(url)
    [name] = client.fill(1)
    monkeypatch.delattr(s3.Bucket, "_ask_client")
    assert client.get(name) == Read.DONE


def test_a_rotated_file_of_credentials_is_read_again(bucket, monkeypatch, tmp_path):
    def rotate(secret):
        lines = f"[default]\naws_access_key_id={USER}\naws_secret_access_key={secret}\n"
        (tmp_path / "credentials").write_text(lines)

    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    rotate("stale")
    backend = parse_url(bucket.url).open(memoryview(bytes(1)), BackendOptions(MIB, 1, 60))
    with pytest.raises(RemoteError, match="secret access key is wrong"):
        backend.connect("", True)
    rotate(SECRET)
    backend.connect("", True)
    assert backend.write(new_names(1), [0], 1).stored == 1


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("kv-pages", "kv-pages.s3.eu-south-1.amazonaws.com/a%20b/ucm-v1-records/terms"),
        ("kv.pages", "s3.eu-south-1.amazonaws.com/kv.pages/a%20b/ucm-v1-records/terms"),
    ],
)
def test_reads_would_go_to_the_buckets_own_region(monkeypatch, name, address):
    """Nothing is sent: both ways to the network are replaced."""
    from botocore.awsrequest import AWSResponse
    from botocore.httpsession import URLLib3Session

    class Empty:
        def stream(self):
            yield b"<ListBucketResult/>"

    class NotSent(Exception):
        pass

    def request(connection, method, path, headers):
        assert "/eu-south-1/s3/" in headers["Authorization"]
        raise NotSent(connection.host + path)

    def send(_, request):
        assert urlsplit(request.url).query.startswith("list-type")
        return AWSResponse(request.url, 200, {"x-amz-bucket-region": "eu-south-1"}, Empty())

    monkeypatch.setattr(URLLib3Session, "send", send)
    monkeypatch.setattr(http.client.HTTPConnection, "request", request)
    monkeypatch.setattr("botocore.utils.getproxies", dict)
    with dummy_credentials(), pytest.raises(NotSent) as raised:
        Client(f"s3://{name}/a%20b")
    assert raised.value.args == (address,)


def test_a_directory_bucket_is_refused():
    with pytest.raises(StoreError, match="use a general purpose bucket"):
        parse_url("s3://pages--use1-az4--x-s3/kv")


def test_mistakes_are_named_and_credentials_are_not(bucket, monkeypatch, new_host, capsys):
    def error(url=bucket.url):
        return probe(url, timeout_s=60).error

    assert "the bucket absent does not exist" in error(bucket.url.replace(bucket.bucket, "absent"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}x")
    store = new_host(bucket)
    eventually(lambda: not is_healthy(store))
    log = capsys.readouterr().out
    assert "the secret access key is wrong" in log and SECRET not in log
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "nobody")
    assert "does not know the access key id" in error()

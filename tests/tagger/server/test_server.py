import asyncio
import http.client
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3
from PIL import Image

import polytag
from polytag.tagger.server.decoders import MemoryBudget
from polytag.tagger.server.listening import listening_socket
from tests.awkward import awkward_files, bad_files
from tests.helpers import command, encoded, wait_for
from tests.servers import open_export, serving, serving_here


class Gated:
    """A network that waits for `gate`, and notes the sizes of its batches."""

    batch_size, concurrency = 8, 1

    def __init__(self, network):
        self.network, self.gate, self.sizes = network, threading.Event(), []

    def __call__(self, pixels):
        self.sizes.append(len(pixels))
        assert self.gate.wait(60)
        return self.network(pixels)


@pytest.fixture
def photo(shipped):
    return (shipped / "photos/60.png").read_bytes()


@pytest.fixture(scope="module")
def tagger(shipped):
    return polytag.load(shipped / "onnx")


def answer(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def test_it_listens_on_loopback_and_is_healthy(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert server.get("health").json() == {"status": "ok", "classes": 5, "queued": 0}


def test_answers_are_not_held_back_by_tcp():
    with (
        listening_socket("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as connection,
    ):
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_body_and_a_form_get_the_tags_of_load(server, tagger, photo):
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    responses = [
        server.tag(photo),
        server.tag(photo, headers=as_curl_sends_it),
        server.tag(iter([photo[:99], photo[99:]])),
        server.tag(fields={"image": ("a.png", photo)}),
        server.tag(fields={"note": "mine", "file": ("../../a", photo, "text/plain")}),
    ]
    assert tagger.tag(photo)
    assert [each.json() for each in responses] == [{"tags": tagger.tag(photo)}] * 5


def test_the_query_replaces_the_rule(server, tagger, photo):
    assert server.tag(photo, "top_k=1").json()["tags"] == tagger.tag(photo, top_k=1)
    assert len(server.tag(photo, "threshold=0").json()["tags"]) == 5
    assert {server.tag(photo, bad).status for bad in ("top_k=0", "threshold=nan")} == {422}


def test_what_is_no_image_gets_400(server, photo):
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    responses = [
        *map(server.tag, bad_files().values()),
        server.tag(fields={"image": "a.png"}),
        server.tag(fields=[("image", ("a.png", photo))] * 2),
        server.tag(photo, headers=form),
        server.tag(photo, headers={"Content-Type": "multipart/form-data"}),
    ]
    assert {(each.status, type(each.json()["detail"])) for each in responses} == {(400, str)}


def test_a_path_or_a_url_is_not_opened(server, shipped):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for text in (str(shipped / "photos/0.png"), f"http://127.0.0.1:{bait.getsockname()[1]}/"):
            assert server.tag(text).status == 400
            assert server.tag(json={"url": text, "path": text}).status == 400
            assert server.tag(fields={"image": (text, b"")}).status == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


@pytest.mark.parametrize(
    ("headers", "usually", "behind_a_proxy"),
    [
        ({"Host": "LOCALHOST:80"}, 200, 200),
        ({"Host": "[::1]:80", "Origin": "http://[::1]:80"}, 200, 200),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403, 403),
        ({"Host": "127.0.0.1.example", "Sec-Fetch-Site": "same-origin"}, 403, 403),
        ({"Host": "[", "Origin": "http://["}, 403, 403),
        ({"Origin": "https://other.example"}, 403, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403, 403),
        ({"Origin": "null"}, 403, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403, 403),
        ({"Host": "tags.example:8443"}, 403, 200),
        ({"Origin": "https://tags.example"}, 403, 200),
    ],
)
def test_foreign_hosts_and_other_sites_get_403(
    server, shipped, photo, headers, usually, behind_a_proxy
):
    assert server.tag(photo, headers=headers).status == usually
    with serving_here(*open_export(shipped / "onnx"), ["Tags.example"]) as proxied:
        assert proxied.tag(photo, headers=headers).status == behind_a_proxy


def test_a_foreign_host_gets_no_page_either(server):
    for route in ("", "health", "openapi.json"):
        assert urllib3.request("GET", server.url + route, headers={"Host": "a.b"}).status == 403


def test_a_large_body_gets_413_before_it_is_sent(server):
    status, body = answer(server.begin(2**20 + 1))
    assert status == 413 and "1,048,576 bytes" in body["detail"]


def test_a_large_body_of_unknown_length_gets_413(server):
    assert server.tag(bytes(2**16) for _ in range(17)).status == 413


@pytest.mark.parametrize("size", [(2000, 1001), (70_000, 1), (20_000, 20_000)])
def test_a_large_image_gets_413_from_its_header(server, size):
    assert server.tag(encoded(Image.new("1", size), "PNG", compress_level=1)[:200]).status == 413


def test_the_openapi_description_has_the_routes_and_the_refusals(server):
    routes = server.get("openapi.json").json()["paths"]
    assert set(routes) == {"/tag", "/health"}
    assert {"200", "400", "413", "503"} < set(routes["/tag"]["post"]["responses"])
    assert "multipart/form-data" in routes["/tag"]["post"]["requestBody"]["content"]


def test_waiting_requests_are_batched_and_a_full_queue_gets_503(shipped, tagger):
    description, network = open_export(shipped / "onnx")
    photos = [(shipped / f"photos/{number}.png").read_bytes() for number in range(6)]
    with (
        serving_here(description, gated := Gated(network), queue=6) as server,
        ThreadPoolExecutor(6) as clients,
    ):
        responses = clients.map(lambda data: server.tag(data, "threshold=0"), photos)
        wait_for(lambda: server.get("health").json()["queued"] == 6)
        refused = server.tag(photos[0])
        gated.gate.set()
        for response, tags in zip(responses, tagger.tag(photos, threshold=0), strict=True):
            assert response.json()["tags"] == pytest.approx(tags, abs=1e-5)
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert sum(gated.sizes) == 6 and max(gated.sizes) > 1
        assert server.tag(photos[0]).status == 200


def test_large_images_take_turns_and_none_is_passed_over():
    async def shares(sizes):
        budget, at_work, seen = MemoryBudget(10), [], []

        async def work(size):
            async with budget.share(size):
                at_work.append(size)
                seen.append([*at_work])
                await asyncio.sleep(0.01)
                at_work.remove(size)

        await asyncio.gather(*map(work, sizes))
        return seen

    assert asyncio.run(shares([4, 5, 20, 1, 9])) == [[4], [4, 5], [20], [1], [1, 9]]


def test_a_body_that_waits_on_the_disk_gets_the_same_tags(shipped, tagger, photo):
    large = photo + bytes(3 << 20)
    with serving_here(*open_export(shipped / "onnx")) as server:
        answers = server.tag(large), server.tag(fields={"image": ("a.png", large)})
    assert [each.json()["tags"] for each in answers] == [tagger.tag(photo)] * 2


def test_slow_and_vanished_clients_hold_no_place(shipped, photo):
    with serving_here(*open_export(shipped / "onnx"), queue=1, upload_seconds=1) as server:
        slow = server.begin(len(photo), photo[:9])
        server.begin(len(photo), photo[:9]).close()
        assert server.tag(photo).status == 200
        assert answer(slow)[0] == 408
        assert server.get("health").json()["queued"] == 0


def test_a_failure_of_the_network_fails_only_its_requests(shipped, photo):
    description, network = open_export(shipped / "onnx")
    with serving_here(description, gated := Gated(None)) as server:
        gated.gate.set()
        assert server.tag(photo).status == 500
        gated.network = network
        assert server.tag(photo).status == 200


@pytest.mark.parametrize("model", ["onnx", "model"])
def test_sigterm_finishes_open_requests(shipped, tagger, model):
    photo = awkward_files()["turned6.jpg"]

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(open_request.getpeername())

    with serving(model_dir=shipped / model) as server:
        open_request = server.begin(len(photo), photo[:9])
        assert server.get("health").status == 200
        server.process.send_signal(signal.SIGTERM)
        wait_for(refuses, server.process)
        open_request.sendall(photo[9:])
        status, body = answer(open_request)
        assert (status, body["tags"]) == (200, pytest.approx(tagger.tag(photo), abs=1e-4))
        assert server.process.wait(60) == 0 and "Traceback" not in server.process.stderr.read()


def test_a_port_in_use_and_a_model_folders_flag_are_named(shipped, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = {"model_dir": shipped / "onnx", "port": taken.getsockname()[1]}
        assert command("serve", **flags) == 1
        assert "Address already in use; see --host and --port" in capsys.readouterr().err
        assert command("serve", **flags, image_size=32) == 2
        assert "--image_size is for a model folder" in capsys.readouterr().err


def test_it_says_how_unfamiliar_a_photo_is_if_asked(server, photo, tagger):
    assert "unfamiliar" not in server.tag(photo).json()
    found = server.tag(photo, "unfamiliar=1").json()["unfamiliar"]
    assert found == pytest.approx(tagger.unfamiliar(photo), abs=1e-3) and 0 < found < 1

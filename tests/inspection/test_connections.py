"""No worker reads a reply from a connection that another process uses."""

import asyncio
import http.client
import multiprocessing
import re
import socket
import threading

import pytest

from memsafe import DataLoader
from memsafe._inspection.dataset_contents import holds_live_source
from tests import servers
from tests.oracle import needs_fork, printed_error

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")]


@pytest.fixture(scope="module")
def url():
    with servers.numbers() as address:
        yield address


def port_of(url):
    return int(url.rpartition(":")[2])


class Remote:
    """A sample is the number that the server gave, and the port of the connection that it came over."""

    def __init__(self, client, get):
        self.client, self.get = client, get
        self.first_port = self[0][1]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return tuple(map(int, self.get(self.client, index).split()))


def by_requests(url):
    session = pytest.importorskip("requests").Session()
    session.trust_env = False
    return Remote(session, lambda client, index: client.get(f"{url}/{index}", timeout=5).content)


def by_urllib3(url):
    pool = pytest.importorskip("urllib3").PoolManager(retries=False, timeout=5)
    return Remote(pool, lambda client, index: client.request("GET", f"{url}/{index}").data)


def by_one_pool(url):
    pool = pytest.importorskip("urllib3").HTTPConnectionPool("127.0.0.1", port_of(url), retries=False, timeout=5)
    return Remote(pool, lambda client, index: client.request("GET", f"/{index}").data)


def by_http_client(url):
    def get(client, index):
        client.request("GET", f"/{index}")
        return client.getresponse().read()

    return Remote(http.client.HTTPConnection("127.0.0.1", port_of(url), timeout=5), get)


def by_httpx(url):
    client = pytest.importorskip("httpx2").Client(trust_env=False)
    return Remote(client, lambda client, index: client.get(f"{url}/{index}").content)


def by_socket(url):
    def get(client, index):
        client.sendall(b"GET /%d HTTP/1.1\r\n\r\n" % index)
        return client.recv(1000).partition(b"\r\n\r\n")[2]

    return Remote(socket.create_connection(("127.0.0.1", port_of(url)), timeout=5), get)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("make", [by_requests, by_urllib3, by_one_pool, by_http_client, by_httpx])
def test_each_worker_gets_its_own_connection_and_the_parent_keeps_its(make, workers, url):
    dataset = make(url)
    numbers, ports = zip(*DataLoader(dataset, None, num_workers=workers), strict=True)
    assert numbers == tuple(range(8))
    assert len({dataset.first_port, *ports}) == 1 + workers
    assert dataset[5] == (5, dataset.first_port)
    assert not holds_live_source(dataset)


def test_a_response_that_is_being_read_is_a_live_source(url):
    session = by_requests(url).client
    with session.get(f"{url}/1", stream=True) as response:
        assert holds_live_source([response])


@pytest.mark.parametrize("on_error", ["raise", "replace"])
@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_a_bare_socket_is_an_error_that_names_it(on_error, url):
    dataset = by_socket(url)
    with dataset.client:
        text = printed_error(DataLoader(dataset, 2, num_workers=2, on_error=on_error))
        assert re.search(r"`dataset\.client` was connected before the fork.*spawn", text)
        assert dataset[5] == (5, dataset.first_port)


class Locked(Remote):
    def __init__(self, remote):
        vars(self).update(vars(remote), lock=multiprocessing.Lock())

    def __getitem__(self, index):
        with self.lock:
            return super().__getitem__(index)


@pytest.mark.parametrize(("wrap", "workers"), [(lambda remote: remote, 1), (Locked, 2)])
def test_a_bare_socket_stays_with_an_only_worker_or_beside_a_lock(wrap, workers, url):
    dataset = wrap(by_socket(url))
    with dataset.client:
        got = list(DataLoader(dataset, None, num_workers=workers))
    assert got == [[index, dataset.first_port] for index in range(8)]


def test_an_fsspec_filesystem_from_before_the_fork_says_to_spawn(url):
    pytest.importorskip("aiohttp")
    fsspec, loop = pytest.importorskip("fsspec"), asyncio.new_event_loop()  # Its own loop's thread would never end.
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    files = fsspec.filesystem("http", loop=loop, skip_instance_cache=True)
    try:
        dataset = Remote(files, lambda client, index: client.cat_file(f"{url}/{index}"))
        with pytest.raises(RuntimeError, match=r"fsspec filesystem was made before the fork.*spawn"):
            list(DataLoader(dataset, 2, num_workers=1))
    finally:
        files.close_session(loop, files._session)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()

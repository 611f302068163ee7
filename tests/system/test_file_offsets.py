import io
import os
import pickle
import sys
import tarfile
import zipfile

import pytest

from memsafe._system import file_offsets, segments

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]
fcntl = pytest.importorskip("fcntl")
CONTENT = b"".join(b"%08d" % number for number in range(10_000))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "records").write_bytes(CONTENT)
    return tmp_path / "records"


def in_worker(recorded, work):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            file_offsets.unshare(recorded)
            os.write(writer, pickle.dumps(work()))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(answer)


@pytest.mark.parametrize("buffering", [0, -1])
@pytest.mark.parametrize("fate", [lambda _: None, os.unlink, lambda path: path.rename(path.with_name("moved"))])
def test_each_worker_reads_on_from_where_the_parent_was(path, buffering, fate):
    with open(path, "rb", buffering=buffering) as file:
        file.read(16)
        fate(path)
        recorded = file_offsets.record()
        assert [in_worker(recorded, file.read) for _ in range(2)] == [CONTENT[16:]] * 2
        assert file.read() == CONTENT[16:]


def test_a_later_worker_starts_at_the_recorded_offset(path):
    with open(path, "rb", buffering=0) as file:
        file.seek(80)
        recorded = file_offsets.record()
        file.seek(800)
        assert in_worker(recorded, lambda: (file.read(8), os.pread(file.fileno(), 8, 8))) == (b"00000010", b"00000001")


def test_archives_give_the_right_members(tmp_path):
    members = {str(number): CONTENT[number : number + 5000] for number in range(9)}
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped, tarfile.open(tmp_path / "a.tar", "w") as tarred:
        for name, data in members.items():
            zipped.writestr(name, data)
            (info := tarfile.TarInfo(name)).size = len(data)
            tarred.addfile(info, io.BytesIO(data))
    with zipfile.ZipFile(tmp_path / "a.zip") as zipped, tarfile.open(tmp_path / "a.tar") as tarred:

        def read_all():
            return [
                {name: read(name) for name in members} for read in (zipped.read, lambda n: tarred.extractfile(n).read())
            ]

        zipped.read("0")
        recorded = file_offsets.record()
        assert in_worker(recorded, read_all) == in_worker(recorded, read_all) == read_all() == [members] * 2


@pytest.mark.parametrize("inheritable", [False, True])
def test_flags_are_kept(path, inheritable):
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb", buffering=0) as file:
        os.set_inheritable(file.fileno(), inheritable)

        def flags():
            return file.read(8), os.get_blocking(file.fileno()), os.get_inheritable(file.fileno())

        assert in_worker(file_offsets.record(), flags) == flags() == (b"00000000", False, inheritable)


def test_only_regular_files_that_are_open_for_reading_alone_are_recorded(path):
    buffer = segments._memory_file("buffer")
    others = [*os.pipe(), buffer, os.open(os.devnull, os.O_RDONLY), os.open(path.parent, os.O_RDONLY)]
    others += [os.open(path, flags) for flags in (os.O_RDWR, os.O_WRONLY | os.O_APPEND, os.O_PATH)]
    recorded = {file.descriptor for file in file_offsets.record()}
    for descriptor in others:
        os.close(descriptor)
    assert recorded.isdisjoint(others)


def test_a_descriptor_that_was_used_again_is_left_alone(path):
    path.with_name("other").write_bytes(b"other")
    with open(path, "rb", buffering=0) as file, open(path.with_name("other"), "rb") as other:
        file.seek(3)
        recorded = [each for each in file_offsets.record() if each.descriptor == file.fileno()]
        os.dup2(other.fileno(), file.fileno())
        assert in_worker(recorded, file.read) == b"other"


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_lock_is_still_held_and_can_be_taken_again(path, is_shared):
    lock = (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB

    def is_locked():
        with open(path, "rb") as rival:
            try:
                fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def as_the_only_holder():
        with open(path, "rb", buffering=0) as file:
            fcntl.flock(file, lock)
            file_offsets.unshare(file_offsets.record())
            return is_locked(), fcntl.flock(file, lock)

    assert in_worker([], as_the_only_holder) == (True, None)


def test_a_file_under_a_shared_lock_gets_its_own_offset(path):
    with open(path, "rb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        assert in_worker(file_offsets.record(), file.read) == file.read() == CONTENT

"""The manual's programs for S3 run against a real S3-compatible server, and a used client is safe to fork."""

import json
import sys
from importlib.util import find_spec

import pytest

from tests import servers
from tests.launching import launch, needs
from tests.test_docs import blocks
from tests.warm import TORCH

pytestmark = [
    needs("boto3", "moto", "flask", "flask_cors", "PIL"),
    pytest.mark.skipif(sys.platform != "linux", reason="the programs run as one script, so workers must be forked"),
    pytest.mark.slow,
]

# 32 images of different sizes, of which the last is corrupt.
UPLOAD = """
import io, json, multiprocessing, os
os.environ.update(json.load(open("variables.json")))
multiprocessing.set_start_method("fork")
import boto3, PIL.Image
uploader, stored = boto3.client("s3", endpoint_url=os.environ["S3_ENDPOINT"]), []
uploader.create_bucket(Bucket="photos")
for number in range(32):
    PIL.Image.new("RGB", (8 + number, 8)).save(file := io.BytesIO(), "BMP")
    stored.append(file.getvalue() if number < 31 else b"corrupt")
    uploader.put_object(Bucket="photos", Key=f"train/{number:02}.bmp", Body=stored[-1])
print(sum(map(len, stored)))
"""
# The keep-alive server's replies show whose connection a worker uses.
USED_CLIENT = """
class Numbers:
    def __init__(self):
        self.client = boto3.client("s3", endpoint_url=os.environ["KEEP_ALIVE_ENDPOINT"])

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.client.get_object(Bucket="numbers", Key=str(index))["Body"].read().split()

first = (numbers := Numbers())[0]
got = list(memsafe.DataLoader(numbers, None, num_workers=2))
print([int(number) for number, _ in got], len({port for _, port in [first, *got]}), numbers[0] == first)
"""


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    programs = [each for each in blocks("docs/s3.md", "python") if find_spec("s3fs") or "import s3fs" not in each]
    with servers.s3() as variables, servers.numbers() as keep_alive:
        (folder / "variables.json").write_text(json.dumps(variables | {"KEEP_ALIVE_ENDPOINT": keep_alive}))
        same_packages = f"import sys; sys.path[:] = {sys.path!r}"
        (folder / "read.py").write_text("\n".join([same_packages, UPLOAD, *programs, USED_CLIENT]))
        return launch(folder, "read.py", imported=TORCH).splitlines()


def test_the_boto3_program_reads_every_image_and_replaces_the_corrupt_one(printed):
    assert printed[1] == "32 images, 1 replaced"


@needs("s3fs")
def test_the_s3fs_programs_read_every_byte(printed):
    assert printed[2:-1] == [f"{printed[0]} bytes"] * 2


def test_workers_leave_the_connection_of_a_used_boto3_client_alone(printed):
    assert printed[-1] == f"{[*range(8)]} 3 True"

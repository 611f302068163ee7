import os
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from memsafe._base.text import GIB, MIB
from memsafe._system import Gpu, cuda, nvml, snapshot, torch_has_gpu_support
from memsafe._system.current import host
from memsafe._system.nvml import Devices, GpuActivity
from tests.system.helpers import run_python, write_tree
from tests.system.nvml_driver import ERRORS, NOT_SUPPORTED, install_driver


def use_torch_build(monkeypatch, cuda=None, hip=None, initialized=False):
    monkeypatch.setitem(sys.modules, "torch.version", SimpleNamespace(cuda=cuda, hip=hip))
    monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(is_initialized=lambda: initialized))


@pytest.fixture
def driver(monkeypatch):
    driver = install_driver(monkeypatch)
    use_torch_build(monkeypatch, cuda="12.4")
    yield driver
    assert driver.users == 0


def test_devices_are_read_and_printed(driver):
    now = snapshot()
    assert now.cuda_available is True
    assert now.gpus[2] == Gpu(2, "Model T", "GPU-bb33", 16 * GIB, 12 * GIB, 40)
    assert "Model T, 12 GiB free of 16 GiB, 40% busy" in str(now)


@pytest.mark.parametrize(
    ("visible", "uuids"),
    [
        ("2,0", ["GPU-bb33", "GPU-aa11"]),
        (" 1 , 2", ["GPU-aa22", "GPU-bb33"]),
        ("0,2,-1,1", ["GPU-aa11", "GPU-bb33"]),
        ("1,7,0", ["GPU-aa22"]),
        ("GPU-aa22,GPU-b", ["GPU-aa22", "GPU-bb33"]),
        ("MIG-cc44", ["MIG-cc44"]),
        ("GPU-aa", []),
        ("MIG-none", []),
        ("0,0", []),
        ("NoDevFiles", []),
        ("-1", []),
    ],
)
def test_visible_devices_are_chosen_and_numbered_as_cuda_does(driver, monkeypatch, visible, uuids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    now = snapshot()
    assert [(gpu.index, gpu.uuid) for gpu in now.gpus] == list(enumerate(uuids))
    assert now.cuda_available is bool(uuids)


def test_unsupported_fields_are_unknown(driver):
    driver.broken = dict.fromkeys(["GetName", "GetMemoryInfo", "GetUtilizationRates"], NOT_SUPPORTED)
    now = snapshot()
    assert now.gpus[0] == Gpu(0, None, "GPU-aa11", None, None, None)
    assert "unknown model, memory unknown" in str(now)


def test_device_that_cannot_be_opened_takes_no_index(driver, monkeypatch):
    driver.forbidden = {0}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert [gpu.uuid for gpu in snapshot().gpus] == ["GPU-aa22"]


@pytest.mark.parametrize("call", ["InitWithFlags", "GetCount_v2"])
def test_cuda_is_unknown_when_nvml_fails_unless_torch_already_uses_it(driver, monkeypatch, call):
    driver.broken = {call: ERRORS["unknown"]}
    assert (snapshot().gpus, snapshot().cuda_available) == ((), None)
    use_torch_build(monkeypatch, cuda="12.4", initialized=True)
    assert snapshot().cuda_available is True


def test_cpu_build_sees_devices_but_cannot_use_them(driver, monkeypatch):
    use_torch_build(monkeypatch)
    assert (len(snapshot().gpus), snapshot().cuda_available, torch_has_gpu_support()) == (3, False, False)


def test_rocm_build_needs_the_amd_driver_and_a_visible_device(driver, monkeypatch):
    use_torch_build(monkeypatch, hip="6.2")
    monkeypatch.setattr(host, "has_amd_driver", lambda: False)
    assert (snapshot().cuda_available, torch_has_gpu_support()) == (False, True)
    monkeypatch.setattr(host, "has_amd_driver", lambda: True)
    assert snapshot().cuda_available is True
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    assert snapshot().cuda_available is False


@pytest.mark.parametrize(
    ("source", "supported"),
    [
        ("__all__ = ['cuda', 'hip']\ncuda: Optional[str] = None\nhip: Optional[str] = None", False),
        ("cuda: Optional[str] = '12.4'\nhip: Optional[str] = None", True),
        ("cuda = None\nhip = '6.2.41133'", True),
    ],
)
def test_build_is_read_without_importing_torch(tmp_path, monkeypatch, source, supported):
    write_tree(tmp_path, {"torch/__init__.py": "raise SystemExit", "torch/version.py": source})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(cuda, "_installed_backends", cuda._installed_backends.__wrapped__)
    for name in ("torch", "torch.version"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert torch_has_gpu_support() is supported


def test_real_answers_agree_with_torch():
    output = run_python("""
        from memsafe._system import snapshot, torch_has_gpu_support

        supported, available = torch_has_gpu_support(), snapshot().cuda_available
        import warnings
        warnings.simplefilter("ignore")
        import torch

        print(supported == bool(torch.version.cuda or torch.version.hip))
        print(available in (None, torch.cuda.is_available()))
    """)
    assert output.split() == ["True", "True"]


def test_real_bindings_raise_and_print_nothing_with_or_without_a_driver():
    output = run_python("""
        from memsafe._system import current, snapshot

        current.host.has_nvidia_driver = lambda: True
        print(type(snapshot().gpus).__name__)
    """)
    assert output == "tuple"


ACTIVITY = GpuActivity(
    index=0,
    name="Model T",
    uuid="GPU-aa11",
    power_watts=251.5,
    gpu_celsius=61,
    memory_celsius=72,
    sm_percent=40,
    memory_percent=7,
    encoder_percent=3,
    decoder_percent=5,
    memory_clock_mhz=9501,
    processor_clock_mhz=1710,
    used_bytes=4 * GIB - 300 * MIB,
    total_bytes=16 * GIB,
)
FIELDS_OF_CALLS = {
    ("GetPowerUsage",): ["power_watts"],
    ("GetTemperatureV", "GetTemperature"): ["gpu_celsius"],
    ("GetFieldValues",): ["memory_celsius"],
    ("GetUtilizationRates",): ["sm_percent", "memory_percent"],
    ("GetEncoderUtilization",): ["encoder_percent"],
    ("GetDecoderUtilization",): ["decoder_percent"],
    ("GetClockInfo",): ["memory_clock_mhz", "processor_clock_mhz"],
    ("GetMemoryInfo_v2", "GetMemoryInfo"): ["used_bytes", "total_bytes"],
}


def first_activity():
    with closing(Devices("0")) as devices:
        return devices.activity()[0]


def test_activity_has_the_columns_of_dmon_in_its_units(driver):
    assert first_activity() == ACTIVITY


@pytest.mark.parametrize("error", ERRORS)
def test_an_error_blanks_only_the_fields_of_its_call(driver, error):
    for calls, fields in FIELDS_OF_CALLS.items():
        driver.broken = dict.fromkeys(calls, ERRORS[error])
        assert first_activity() == replace(ACTIVITY, **dict.fromkeys(fields))


def test_old_driver_is_read_through_the_calls_that_it_has(driver):
    driver.missing = {"GetTemperatureV", "GetMemoryInfo_v2", "GetFieldValues"}
    assert first_activity() == replace(ACTIVITY, memory_celsius=None, used_bytes=4 * GIB)


def test_new_driver_is_read_without_the_deprecated_temperature_call(driver):
    driver.missing = {"GetTemperature"}
    assert first_activity() == ACTIVITY


@pytest.mark.parametrize(
    ("field", "celsius"),
    [
        ((0, 0, "dVal", 72.0), 72),
        ((0, 3, "ullVal", 72), 72),
        ((0, 5, "siVal", 72), 72),
        ((0, 1, "uiVal", 0), None),
        ((NOT_SUPPORTED, 1, "uiVal", 12345), None),
        ((0, 99, "uiVal", 72), None),
    ],
)
def test_memory_temperature_follows_the_fields_own_status_and_type(driver, field, celsius):
    driver.memory_temperature = field
    assert first_activity().memory_celsius == celsius


def test_users_of_each_device_are_listed(driver):
    driver.pids = {1: [41, 42]}
    with closing(Devices(None)) as devices:
        assert devices.users() == (set(), {41, 42}, set())
        driver.broken = {"GetComputeRunningProcesses_v3": ERRORS["no permission"]}
        assert devices.users() == (set(), set(), set())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_waits_until_the_driver_is_not_being_called(driver):
    entered, forking, inside = threading.Event(), threading.Event(), []

    def slow_call():
        inside.append(True)
        entered.set()
        forking.wait()
        threading.Event().wait(0.1)
        inside.clear()

    with closing(Devices("0")) as devices:
        driver.on_power_reading = slow_call
        reader = threading.Thread(target=devices.activity)
        reader.start()
        entered.wait()
        forking.set()
        if not (pid := os.fork()):
            os._exit(len(inside) or int(len(nvml.gpus()) != 3))
        reader.join()
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.gpu
@pytest.mark.skipif(not (shutil.which("nvidia-smi") and nvml.gpus()), reason="needs an NVIDIA GPU")
def test_real_device_agrees_with_nvidia_smi():
    gpu = first_activity()
    query = ["nvidia-smi", "-i", gpu.uuid, "--query-gpu=memory.total,temperature.gpu", "--format=csv,noheader,nounits"]
    total_mib, celsius = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split(",")
    if "N/A" not in total_mib:
        assert gpu.total_bytes / MIB == pytest.approx(int(total_mib), abs=2)
    assert gpu.gpu_celsius == (None if "N/A" in celsius else pytest.approx(int(celsius), abs=15))


@pytest.mark.parametrize("visible", [None, "0", "GPU-aa11"])
def test_a_partitioned_card_is_read_as_the_instance_that_cuda_runs_on(driver, monkeypatch, visible):
    driver.partitioned = {0}
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpu = snapshot().gpus[0]
    assert (gpu.uuid, gpu.total_bytes, gpu.free_bytes) == ("MIG-cc44", 5 * GIB, 4 * GIB)

"""A stand-in for the driver's C library, under the real `pynvml`. Its numbers are those of NVIDIA's `nvml.h`."""

import ctypes

import pytest

from memsafe._base.text import GIB, MIB
from memsafe._system.current import host

UUIDS = (b"GPU-aa11", b"GPU-aa22", b"GPU-bb33", b"MIG-cc44")
_MIG_POSITION = 3
ERRORS = {
    "uninitialized": 1,
    "invalid argument": 2,
    "not supported": 3,
    "no permission": 4,
    "GPU is lost": 15,
    "version mismatch": 25,
    "unknown": 999,
}
NOT_SUPPORTED, _NOT_FOUND, _INSUFFICIENT_SIZE = ERRORS["not supported"], 6, 7
_GPU_SENSOR, _MEMORY_TEMPERATURE_FIELD = 0, 82
_CLOCKS_MHZ = {0: 1695, 1: 1710, 2: 9501, 3: 1500}  # Graphics, SM, memory and video.


def install_driver(monkeypatch):
    pynvml, driver = pytest.importorskip("pynvml"), Driver()
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(host, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(pynvml, "nvmlLib", driver)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return driver


def _fill(reference, **values):
    for name, value in values.items():
        setattr(reference._obj, name, value)


def _position(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value - 1


def _open(reference, position):
    ctypes.cast(reference, ctypes.POINTER(ctypes.c_void_p))[0] = position + 1


class Driver:
    """Three devices and a MIG instance. Calls are named without `nvml` and `nvmlDevice`."""

    def __init__(self):
        self.users = 0
        self.broken = {}  # The error code of each call that fails.
        self.missing = set()
        self.forbidden = set()  # The positions of devices that may not be opened.
        self.partitioned = set()  # The positions of devices in MIG mode. The instance is in their third slot.
        self.pids = {}
        self.busy_percent = {}
        self.memory_temperature = (0, 1, "uiVal", 72)  # Status, type, member of the union and value.
        self.on_power_reading = lambda: None

    def __getattr__(self, symbol):
        name = symbol.removeprefix("nvml").removeprefix("Device")
        if name == symbol or name in self.missing:
            raise AttributeError(symbol)
        function = getattr(self, name)

        def call(*arguments):
            if not self.users and name != "InitWithFlags":
                return ERRORS["uninitialized"]
            return self.broken.get(name) or function(*arguments) or 0

        return call

    def InitWithFlags(self, flags):
        self.users += 1

    def Shutdown(self):
        self.users -= 1

    def GetCount_v2(self, number):
        _fill(number, value=3)

    def GetHandleByIndex_v2(self, index, device):
        return ERRORS["no permission"] if index.value in self.forbidden else _open(device, index.value)

    def GetHandleByUUID(self, uuid, device):
        return _open(device, UUIDS.index(uuid.value)) if uuid.value in UUIDS else _NOT_FOUND

    def GetUUID(self, handle, text, length):
        text.value = UUIDS[_position(handle)]

    def GetName(self, handle, text, length):
        text.value = b"Model T"

    def GetMigMode(self, handle, current, pending):
        _fill(current, value=_position(handle) in self.partitioned)

    def GetMaxMigDeviceCount(self, handle, number):
        _fill(number, value=7)

    def GetMigDeviceHandleByIndex(self, handle, slot, device):
        return _open(device, _MIG_POSITION) if slot.value == 2 else _NOT_FOUND

    def GetMemoryInfo(self, handle, memory):
        if _position(handle) in self.partitioned:
            return ERRORS["no permission"]
        if _position(handle) == _MIG_POSITION:
            return _fill(memory, total=5 * GIB, free=4 * GIB, used=GIB)
        return _fill(memory, total=16 * GIB, free=12 * GIB, used=4 * GIB)

    def GetMemoryInfo_v2(self, handle, memory):
        if memory._obj.version != ctypes.sizeof(memory._obj) | 2 << 24:
            return ERRORS["version mismatch"]
        return _fill(memory, total=16 * GIB, free=12 * GIB, reserved=300 * MIB, used=4 * GIB - 300 * MIB)

    def GetUtilizationRates(self, handle, rates):
        _fill(rates, gpu=self.busy_percent.get(_position(handle), 40), memory=7)

    def GetPowerUsage(self, handle, milliwatts):
        self.on_power_reading()
        _fill(milliwatts, value=251_500)

    def GetTemperature(self, handle, sensor, celsius):
        return _fill(celsius, value=61) if sensor.value == _GPU_SENSOR else NOT_SUPPORTED

    def GetTemperatureV(self, handle, reading):
        return _fill(reading, temperature=61) if reading._obj.sensorType == _GPU_SENSOR else NOT_SUPPORTED

    def GetFieldValues(self, handle, number, fields):
        for field in fields._obj:
            field.nvmlReturn, field.valueType, member, value = self.memory_temperature
            setattr(field.value, member, value)
            if field.fieldId != _MEMORY_TEMPERATURE_FIELD:
                field.nvmlReturn = NOT_SUPPORTED

    def GetEncoderUtilization(self, handle, percent, period_us):
        _fill(percent, value=3)
        _fill(period_us, value=167_000)

    def GetDecoderUtilization(self, handle, percent, period_us):
        _fill(percent, value=5)
        _fill(period_us, value=167_000)

    def GetClockInfo(self, handle, kind, mhz):
        _fill(mhz, value=_CLOCKS_MHZ[kind.value])

    def GetComputeRunningProcesses_v3(self, handle, number, processes):
        pids, room = self.pids.get(_position(handle), []), number._obj.value
        _fill(number, value=len(pids))
        if len(pids) > room:
            return _INSUFFICIENT_SIZE
        for position, pid in enumerate(pids):
            processes[position].pid = pid
        return 0

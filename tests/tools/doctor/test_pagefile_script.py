"""Runs the page-file script in a real PowerShell, against stand-ins for Windows' CIM cmdlets."""

import json
import shutil
import subprocess

import pytest

from memsafe._tools.doctor import PAGEFILE_SCRIPT

# Functions and aliases come before cmdlets, so on Windows too nothing real is reached.
HARNESS = r"""
param($Script, $Scenarios)
function Test-StandIn { $pc.admin }
Set-Alias Test-Administrator Test-StandIn
function Get-CimInstance($ClassName) {
    switch ($ClassName) {
        Win32_ComputerSystem { @{ TotalPhysicalMemory = [uint64] 16GB; AutomaticManagedPagefile = $pc.automatic } }
        Win32_PageFileSetting { $pc.settings }
        Win32_PageFileUsage { @{ Name = 'C:\pagefile.sys'; AllocatedBaseSize = [uint32] 2048 } }
        Win32_LogicalDisk {
            @{ DeviceID = 'C:'; DriveType = 3; FreeSpace = [uint64] $pc.free_gib * 1GB }
            @{ DeviceID = 'D:'; DriveType = 3; FreeSpace = [uint64] 4TB }
            @{ DeviceID = 'Z:'; DriveType = 4; FreeSpace = [uint64] 4TB }
        }
        default { throw "no class $ClassName" }
    }
}
function New-CimInstance($ClassName, $Property, [switch] $Confirm) {
    if ($pc.automatic) { throw 'managed automatically' }
    $pc.settings += $Property
    $Property
}
function Set-CimInstance($InputObject, $Property, [switch] $Confirm) {
    if ($Property.ContainsKey('AutomaticManagedPagefile')) {
        $pc.automatic = $Property.AutomaticManagedPagefile
        return
    }
    if ($pc.refuses) { throw 'Value out of range' }
    foreach ($key in $Property.Keys) {
        if ($Property[$key] -isnot [uint32]) { throw 'Type mismatch' }
        $InputObject[$key] = $Property[$key]
    }
}
$env:SystemDrive = 'C:'
$machines = Get-Content -Raw $Scenarios | ConvertFrom-Json -AsHashtable
foreach ($pc in $machines.Values) {
    $arguments = $pc.arguments
    $pc.said = ''
    try { & $Script @arguments *>&1 | ForEach-Object { $pc.said += "$_`n" } } catch { $pc.error = "$_" }
}
$problems = $null
[void] [Management.Automation.Language.Parser]::ParseFile($Script, [ref] $null, [ref] $problems)
@{ machines = $machines; problems = @($problems | ForEach-Object Message) } | ConvertTo-Json -Depth 9 |
    Set-Content $Scenarios
"""


def page_file(drive, initial_mb, maximum_mb):
    return {"Name": f"{drive}:\\pagefile.sys", "InitialSize": initial_mb, "MaximumSize": maximum_mb}


def by_hand(*settings):
    return {"automatic": False, "settings": list(settings)}


DEFAULT = {"admin": True, "automatic": True, "settings": [], "free_gib": 100, "refuses": False, "arguments": {}}
SCENARIOS = {
    "automatic": {},
    "small": by_hand(page_file("C", 1024, 2048), page_file("D", 16, 32)),
    "just room": {"free_gib": 48},
    "other drive": {"free_gib": 1, "arguments": {"Drive": "d"}},
    "smaller": {"free_gib": 20, "arguments": {"MaximumSizeMB": 16384}},
    "large": by_hand(page_file("C", 65536, 65536)),
    "what if": {"admin": False, "arguments": {"WhatIf": True}},
    "not administrator": {"admin": False},
    "full disk": {"free_gib": 47},
    "network drive": {"arguments": {"Drive": "Z:"}},
    "crossed sizes": {"arguments": {"InitialSizeMB": 900, "MaximumSizeMB": 800}},
    "refused": {"refuses": True},
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    if not shutil.which("pwsh"):
        pytest.skip("PowerShell (pwsh) is not on PATH")
    folder = tmp_path_factory.mktemp("pagefile")
    files = {
        "harness.ps1": HARNESS,
        "pagefile.ps1": PAGEFILE_SCRIPT,
        "scenarios.json": json.dumps({name: DEFAULT | changes for name, changes in SCENARIOS.items()}),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    command = ["pwsh", "-NoProfile", "-NonInteractive", "-File", *(folder / name for name in files)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (finished.returncode, finished.stderr) == (0, "")
    return json.loads((folder / "scenarios.json").read_text())


def test_the_script_is_ascii_so_that_every_powershell_reads_it_alike():
    assert PAGEFILE_SCRIPT.isascii()


def test_the_script_parses(outcome):
    assert outcome["problems"] == []


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("automatic", [page_file("C", 24576, 49152)]),
        ("small", [page_file("C", 24576, 49152), page_file("D", 16, 32)]),
        ("just room", [page_file("C", 24576, 49152)]),
        ("other drive", [page_file("D", 24576, 49152)]),
        ("smaller", [page_file("C", 16384, 16384)]),
    ],
)
def test_the_page_file_is_set_and_a_restart_is_asked_for(outcome, name, settings):
    machine = outcome["machines"][name]
    assert (machine.get("error"), machine["automatic"], machine["settings"]) == (None, False, settings)
    assert "restart is needed" in machine["said"]


def test_the_old_values_are_shown(outcome):
    assert "Old values: C:\\pagefile.sys, initial 1024 MB, maximum 2048 MB" in outcome["machines"]["small"]["said"]


@pytest.mark.parametrize(
    ("name", "channel", "words"),
    [
        ("large", "said", "Nothing to change"),
        ("what if", "said", "New values: C:\\pagefile.sys, initial 24576 MB, maximum 49152 MB"),
        ("not administrator", "error", "administrator rights"),
        ("full disk", "error", "room for a page file of 48128 MB, not 49152 MB"),
        ("network drive", "error", "not a local fixed disk"),
        ("crossed sizes", "error", "cannot be more"),
    ],
)
def test_nothing_is_changed_where_it_should_not_be(outcome, name, channel, words):
    before, machine = DEFAULT | SCENARIOS[name], outcome["machines"][name]
    assert {key: machine[key] for key in before} == before
    assert words in machine[channel]
    assert ("error" in machine) == (channel == "error")


def test_automatic_management_comes_back_if_windows_refuses_the_sizes(outcome):
    machine = outcome["machines"]["refused"]
    assert (machine["automatic"], machine["error"]) == (True, "Value out of range")

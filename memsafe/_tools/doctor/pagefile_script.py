"""A script for the user to read and run. It is ASCII, and keeps to what Windows PowerShell 5.1 has."""

PAGEFILE_SCRIPT = r"""<#
.SYNOPSIS
Sets the Windows page file to 1.5 times RAM initially and 3 times RAM at most.

.DESCRIPTION
The commit limit is RAM plus the page file, and allocations fail at that limit even while RAM is free.
Run this as administrator, then restart Windows. With -WhatIf it only shows what it would do.
Page files on other drives are left as they are.

.PARAMETER Drive
The drive for the page file, such as D: (default: the system drive).

.PARAMETER InitialSizeMB
Its size at start-up (default: 1.5 times RAM).

.PARAMETER MaximumSizeMB
The size that it may grow to (default: 3 times RAM).

.EXAMPLE
powershell -ExecutionPolicy Bypass -File .\pagefile.ps1 -WhatIf
#>
[CmdletBinding(SupportsShouldProcess = $true)]
param(
    [ValidatePattern('^[A-Za-z]:?\\?$')][string] $Drive = $env:SystemDrive,
    [ValidateRange(16, 16777216)][long] $InitialSizeMB,
    [ValidateRange(16, 16777216)][long] $MaximumSizeMB
)

$ErrorActionPreference = 'Stop'
$reserveMB = 2048  # Left free on the drive, even with the page file at its largest.

function Test-Administrator {
    $user = [Security.Principal.WindowsPrincipal] [Security.Principal.WindowsIdentity]::GetCurrent()
    $user.IsInRole([Security.Principal.WindowsBuiltInRole]::Administrator)
}

function Get-PageFileSetting([string] $Path) {
    Get-CimInstance -ClassName Win32_PageFileSetting | Where-Object { $_.Name -eq $Path }
}

if (-not (Test-Administrator)) {
    $problem = 'Changing the page file needs administrator rights. Open PowerShell with "Run as administrator".'
    if ($WhatIfPreference) { Write-Warning $problem } else { throw $problem }
}

$computer = Get-CimInstance -ClassName Win32_ComputerSystem
$wasAutomatic = $computer.AutomaticManagedPagefile
$ramMB = [long] [Math]::Ceiling($computer.TotalPhysicalMemory / 1MB)
$volume = $Drive.Substring(0, 1).ToUpperInvariant() + ':'
$path = "$volume\pagefile.sys"
$initialMB = if ($InitialSizeMB) { $InitialSizeMB } else { [long] [Math]::Ceiling($ramMB * 1.5) }
$maximumMB = if ($MaximumSizeMB) { $MaximumSizeMB } else { [Math]::Max($ramMB * 3, $initialMB) }
if ($initialMB -gt $maximumMB) {
    if ($InitialSizeMB) { throw 'InitialSizeMB cannot be more than MaximumSizeMB.' }
    $initialMB = $maximumMB
}

Write-Host "RAM: $ramMB MB"
Write-Host "Old values: managed automatically: $wasAutomatic"
foreach ($old in @(Get-CimInstance -ClassName Win32_PageFileSetting)) {
    Write-Host "Old values: $($old.Name), initial $($old.InitialSize) MB, maximum $($old.MaximumSize) MB"
}
$heldMB = 0
foreach ($usage in @(Get-CimInstance -ClassName Win32_PageFileUsage)) {
    Write-Host "In use now: $($usage.Name), $($usage.AllocatedBaseSize) MB"
    if ($usage.Name -eq $path) { $heldMB = $usage.AllocatedBaseSize }
}

$setting = Get-PageFileSetting $path
$isLargeEnough = $setting -and $setting.InitialSize -ge $initialMB -and $setting.MaximumSize -ge $maximumMB
if ($isLargeEnough -and -not ($InitialSizeMB -or $MaximumSizeMB)) {
    Write-Host 'Nothing to change: it is set that large already. New sizes take effect at a restart.'
    return
}
Write-Host "New values: $path, initial $initialMB MB, maximum $maximumMB MB"

# Drive type 3 is a local fixed disk.
$disk = Get-CimInstance -ClassName Win32_LogicalDisk | Where-Object { $_.DeviceID -eq $volume -and $_.DriveType -eq 3 }
if (-not $disk) { throw "$volume is not a local fixed disk. Choose another with -Drive. Nothing was changed." }
$roomMB = [Math]::Max([long] 0, [long] [Math]::Floor($disk.FreeSpace / 1MB) + $heldMB - $reserveMB)
if ($roomMB -lt $maximumMB) {
    throw ("Not enough free disk space: $volume has room for a page file of $roomMB MB, not $maximumMB MB. " +
        'Free some, or use -Drive or a smaller -MaximumSizeMB. Nothing was changed.')
}

if ($PSCmdlet.ShouldProcess($path, "Set the page file to $initialMB MB initially and $maximumMB MB at most")) {
    try {
        if ($wasAutomatic) {
            Set-CimInstance -InputObject $computer -Property @{ AutomaticManagedPagefile = $false } -Confirm:$false
        }
        # Ending automatic management may have made a setting for this drive.
        $setting = Get-PageFileSetting $path
        if (-not $setting) {
            $setting = New-CimInstance -ClassName Win32_PageFileSetting -Property @{ Name = $path } -Confirm:$false
        }
        $sizes = @{ InitialSize = [uint32] $initialMB; MaximumSize = [uint32] $maximumMB }
        Set-CimInstance -InputObject $setting -Property $sizes -Confirm:$false
    } catch {
        if ($wasAutomatic) {  # Never leave the machine without a page file.
            Set-CimInstance -InputObject $computer -Property @{ AutomaticManagedPagefile = $true } -Confirm:$false
        }
        throw
    }
    Write-Host 'The page file is set.'
}
Write-Host 'A restart is needed before a new size takes effect.'
"""

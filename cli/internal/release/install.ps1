# Installs a meshd release, after checking its signature and its checksum.
#
#   .\install.ps1 URL|FOLDER [DIR]
#
# MESHD_RELEASE_KEY names a file with the SSH public key to trust instead of the one below.
param([Parameter(Mandatory)][string]$Source, [string]$Dir = "$env:LOCALAPPDATA\Programs\meshd")
[string]$key = '@KEY@'
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'

[string]$work = (New-Item -ItemType Directory -Force -Path (Join-Path $Dir ".meshd-$PID")).FullName

function Get-Part([string]$name) {
    [string]$path = Join-Path $work $name
    if ($Source -match '^https?://') {
        Invoke-WebRequest -UseBasicParsing -Uri "$($Source.TrimEnd('/'))/$name" -OutFile $path
    } else {
        Copy-Item -LiteralPath (Join-Path $Source $name) -Destination $path
    }
    return $path
}

try {
    if ($env:MESHD_RELEASE_KEY) { $key = (Get-Content -LiteralPath $env:MESHD_RELEASE_KEY -Raw).Trim() }
    [string]$platform = if ($env:PROCESSOR_ARCHITECTURE -eq 'ARM64') { 'windows_arm64' } else { 'windows_amd64' }
    [string]$sums = Get-Part 'SHA256SUMS'
    $null = Get-Part 'SHA256SUMS.sig'
    Set-Content -LiteralPath (Join-Path $work 'signers') -Value "release $key" -Encoding Ascii
    # A pipeline would change the line ends of what is signed.
    [System.Diagnostics.Process]$check = Start-Process ssh-keygen -Wait -PassThru -NoNewWindow -WorkingDirectory $work -RedirectStandardInput $sums `
        -RedirectStandardOutput (Join-Path $work 'out') -RedirectStandardError (Join-Path $work 'err') `
        -ArgumentList '-Y verify -f signers -I release -n meshd-release -s SHA256SUMS.sig'
    if ($check.ExitCode -ne 0) { throw "the release's checksums are not signed by the trusted key, so nothing was installed" }
    [string[]]$line = -split (Get-Content -LiteralPath $sums | Where-Object { $_.EndsWith("_$platform.zip") })
    if ($line.Count -ne 2) { throw "the release has nothing for $platform" }
    [string]$archive = Get-Part $line[1]
    if ((Get-FileHash -LiteralPath $archive -Algorithm SHA256).Hash -ne $line[0]) { throw "$($line[1]) does not match its checksum, so nothing was installed" }

    Expand-Archive -LiteralPath $archive -DestinationPath $work
    foreach ($program in Get-ChildItem -LiteralPath $work -Filter '*.exe') {
        # A program that runs can be renamed, and not replaced or removed.
        [string]$target = Join-Path $Dir $program.Name
        if (Test-Path -LiteralPath $target) { Move-Item -LiteralPath $target -Destination "$target.$PID.old" }
        Move-Item -LiteralPath $program.FullName -Destination $target
    }
    Get-ChildItem -LiteralPath $Dir -Filter 'mesh*.old' | Remove-Item -ErrorAction SilentlyContinue
    "installed $($line[1] -replace '^meshd_' -replace "_$platform.zip") in $Dir"
    if (($env:PATH -split ';') -notcontains $Dir) { "add $Dir to your PATH" }
} catch {
    [Console]::Error.WriteLine($_.Exception.Message)
    exit 1
} finally {
    Remove-Item -LiteralPath $work -Recurse -Force
}

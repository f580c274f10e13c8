#!/bin/sh
# Installs a meshd release, after checking its signature and its checksum.
#
#   sh install.sh URL|FOLDER [DIR]
#
# DIR is /usr/local/bin for root, and ~/.local/bin for anyone else.
# MESHD_RELEASE_KEY names a file with the SSH public key to trust instead of this one:
key='@KEY@'
set -eu

fail() {
	echo "$*" >&2
	exit 1
}

[ $# -ge 1 ] || fail "usage: sh install.sh URL|FOLDER [DIR]"
source=${1%/}
if [ $# -ge 2 ]; then dir=$2; elif [ "$(id -u)" = 0 ]; then dir=/usr/local/bin; else dir=$HOME/.local/bin; fi
[ -z "${MESHD_RELEASE_KEY:-}" ] || key=$(tr -d '\r' <"$MESHD_RELEASE_KEY")
command -v ssh-keygen >/dev/null || fail "checking a signature takes ssh-keygen; install OpenSSH's client"
case $(uname -m) in
x86_64) arch=amd64 ;;
aarch64 | arm64) arch=arm64 ;;
*) fail "there is no release for $(uname -m)" ;;
esac
platform=$(uname -s | tr '[:upper:]' '[:lower:]')_$arch

# On the same file system, so that each program is replaced in one step, even while it runs.
{ mkdir -p "$dir" && work=$(mktemp -d "$dir/.meshd-XXXXXX"); } 2>/dev/null || fail "cannot write to $dir; run this with sudo"
trap 'rm -rf "$work"' EXIT
trap 'exit 1' INT TERM

fetch() {
	case $source in
	http://* | https://*) curl -fsSL -o "$work/$1" "$source/$1" ;;
	*) cp -- "$source/$1" "$work/$1" ;;
	esac || fail "cannot get $1 from $source"
}

fetch SHA256SUMS
fetch SHA256SUMS.sig
echo "release $key" >"$work/signers"
ssh-keygen -Y verify -f "$work/signers" -I release -n meshd-release -s "$work/SHA256SUMS.sig" <"$work/SHA256SUMS" >/dev/null 2>&1 ||
	fail "the release's checksums are not signed by the trusted key, so nothing was installed"
line=$(grep "_$platform\\.tar\\.gz\$" "$work/SHA256SUMS") || fail "the release has nothing for $platform"
archive=${line##* }
fetch "$archive"
sum=$(if command -v sha256sum >/dev/null; then sha256sum; else shasum -a 256; fi <"$work/$archive")
[ "${sum%% *}" = "${line%% *}" ] || fail "$archive does not match its checksum, so nothing was installed"

mkdir "$work/new"
tar -xzf "$work/$archive" -C "$work/new" --no-same-owner
chmod 755 "$work"/new/mesh*
mv -f "$work"/new/mesh* "$dir/"
version=${archive#meshd_}
echo "installed ${version%_"$platform".tar.gz} in $dir"
case :$PATH: in
*:"$dir":*) ;;
*) echo "add $dir to your PATH" ;;
esac

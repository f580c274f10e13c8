#!/bin/sh
# Runs inside a freshly installed root, to make it a workspace.
set -eu

useradd --create-home --shell /bin/bash --uid 1000 dev
mkdir -p /etc/sudoers.d
echo 'dev ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/dev
chmod 0440 /etc/sudoers.d/dev

# The workspace is the virtual environment: `pip install` and `npm install -g` just work.
printf '[global]\nbreak-system-packages = true\n' >/etc/pip.conf
chown -R dev:dev /usr/local

# Every program then opens one file for its locale, instead of twelve.
localedef --quiet --add-to-archive /usr/lib/locale/C.utf8

# Shell text runs in this. The link's name is the one that ps shows.
mkdir -p /usr/libexec/meshd
ln -s /usr/bin/bash-static /usr/libexec/meshd/bash

echo 'debconf debconf/frontend select Noninteractive' | debconf-set-selections

# These were copied from the machine that built the image.
: >/etc/resolv.conf
: >/etc/hostname

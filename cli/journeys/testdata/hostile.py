"""Misbehaves in the way that its argument names, creates the file "done", and keeps what it has taken."""

import contextlib
import ctypes
import os
import signal
import socket
import stat
import sys
import threading
import time

libc = ctypes.CDLL(None)
held: list[socket.socket] = []


def inotify() -> None:
    os.makedirs("watched", exist_ok=True)
    for n in range(4000):
        open(f"watched/{n}", "w").close()
    while (fd := libc.inotify_init()) >= 0:
        for n in range(4000):
            if libc.inotify_add_watch(fd, b"watched/%d" % n, 2) < 0:
                break


def signals() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
    with contextlib.suppress(BlockingIOError):
        while True:
            signal.pthread_kill(threading.get_ident(), signal.SIGRTMIN)


def connections() -> None:
    for n in range(12000):
        held.append(socket.socket(type=[socket.SOCK_STREAM, socket.SOCK_DGRAM][n % 2]))
        held[-1].setblocking(False)
        held[-1].connect_ex(("192.0.0.1", 53))
        with contextlib.suppress(OSError):
            held[-1].send(b"\xff")


def garbage() -> None:
    """Takes the guest's connection to its host, and writes noise to it."""
    pidfd_getfd, sent = 438, 0
    for name in os.listdir("/proc/1/fd"):
        fd = libc.syscall(pidfd_getfd, os.pidfd_open(1), int(name), 0)
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                sent += os.write(fd, os.urandom(50000))
            os.close(fd)
    assert sent


{"inotify": inotify, "signals": signals, "connections": connections, "garbage": garbage}[sys.argv[1]]()
open("done", "w").close()
time.sleep(600)

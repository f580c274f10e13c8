"""Changes a workspace's files at random, or describes them: tree.py change SEED, tree.py describe [dense]."""

import hashlib
import os
import random
import shutil
import stat
import struct
import sys

ROOT = "/srv/tree"
# Parts of the image, whose files are deleted and replaced too.
IMAGE = ["/usr/share/perl5", "/usr/share/common-licenses"]
NAMES = ["a", "b", "with space", "é", "line\nbreak", os.fsdecode(b"\xff"), "x" * 200, "-dash", ".hidden"]
ACL = struct.pack("<I" + "HHI" * 5, 2, 1, 6, 2**32 - 1, 2, 4, 1234, 4, 4, 2**32 - 1, 16, 4, 2**32 - 1, 32, 0, 2**32 - 1)
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)


def everything() -> list[str]:
    found = []
    for top in [ROOT, *IMAGE]:
        for parent, directories, files in os.walk(top):
            found += [os.path.join(parent, name) for name in directories + files]
    return sorted(found)


def is_kind(path: str, kind: int) -> bool:
    return stat.S_IFMT(os.lstat(path).st_mode) == kind


def remove(path: str) -> None:
    if os.path.lexists(path):
        (shutil.rmtree if is_kind(path, stat.S_IFDIR) else os.unlink)(path)


def create(r: random.Random, path: str, files: list[str]) -> None:
    remove(path)
    files = [f for f in files if os.path.isfile(f) and f.startswith(ROOT)]
    kind = r.choice(["file", "file", "large", "sparse", "directory", "directory", "symlink", "link", "fifo"])
    if kind == "directory":
        os.mkdir(path)
    elif kind == "symlink":
        os.symlink(r.choice(["/etc/passwd", "../..", "absent", "/"]), path)
    elif kind == "link" and files:
        os.link(r.choice(files), path)
    elif kind == "fifo":
        os.mkfifo(path)
    else:
        with open(path, "wb") as f:
            f.seek(r.randrange(8 << 20) if kind == "sparse" else 0)
            f.write(r.randbytes(r.randrange(2 << 20 if kind == "large" else 5000)))
            f.truncate(f.tell() + (r.randrange(8 << 20) if kind == "sparse" else 0))


def alter(r: random.Random, path: str) -> None:
    action = r.choice(["write", "truncate", "mode", "owner", "time", "attribute", "acl", "capability", "remove", "empty"])
    regular = is_kind(path, stat.S_IFREG)
    if action == "write" and regular:
        with open(path, "r+b") as f:
            f.seek(r.randrange(os.path.getsize(path) + 1))
            f.write(r.randbytes(r.randrange(9000)))
    elif action == "truncate" and regular:
        os.truncate(path, r.randrange(os.path.getsize(path) + 1))
    elif action == "mode" and not os.path.islink(path):
        os.chmod(path, r.randrange(0o10000))
    elif action == "owner":
        os.lchown(path, r.choice([0, 1000, 70000]), r.choice([0, 5, 70000]))
    elif action == "time":
        os.utime(path, ns=(0, r.randrange(2 * 10**18)), follow_symlinks=False)
    elif action == "attribute" and (regular or is_kind(path, stat.S_IFDIR)):
        os.setxattr(path, "user." + r.choice("abc"), r.randbytes(r.randrange(1, 100)))
    elif action == "acl" and regular:
        os.setxattr(path, "system.posix_acl_access", ACL)
    elif action == "capability" and regular:
        os.setxattr(path, "security.capability", CAPABILITY)
    elif action == "remove":
        remove(path)
    elif action == "empty" and is_kind(path, stat.S_IFDIR):
        remove(path)
        os.mkdir(path)


def change(seed: int) -> None:
    r = random.Random(seed)
    os.makedirs(ROOT, exist_ok=True)
    for _ in range(300):
        paths = everything()
        own = [p for p in paths if p.startswith(ROOT)]
        if r.random() < 0.6 or not own:
            parent = r.choice([ROOT, IMAGE[0], *(p for p in own if is_kind(p, stat.S_IFDIR) and len(p) < 1500)])
            create(r, os.path.join(parent, r.choice(NAMES) + r.choice("123")), [p for p in own if is_kind(p, stat.S_IFREG)])
        else:
            alter(r, r.choice(own if r.random() < 0.7 else paths))


def describe(dense: bool) -> None:
    first: dict[int, str] = {}
    for path in everything():
        s = os.lstat(path)
        facts: list[object] = [path, oct(s.st_mode), s.st_uid, s.st_gid, s.st_mtime_ns]
        facts += sorted((name, os.getxattr(path, name, follow_symlinks=False)) for name in os.listxattr(path, follow_symlinks=False))
        if stat.S_ISLNK(s.st_mode):
            facts.append(os.readlink(path))
        if stat.S_ISREG(s.st_mode):
            with open(path, "rb") as f:
                facts += [hashlib.file_digest(f, "sha256").hexdigest(), first.setdefault(s.st_ino, path) if path.startswith(ROOT) else ""]
                if s.st_size > 3 << 20 and not dense:
                    facts.append(s.st_blocks * 512 < s.st_size - (1 << 20))
        print(ascii(facts))


if sys.argv[1] == "change":
    change(int(sys.argv[2]))
else:
    describe(len(sys.argv) > 2)

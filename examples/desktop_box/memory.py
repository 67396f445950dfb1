"""An agent's memory: a git repository in the guest, kept as one bundle at a path or in S3."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from vsock_rpc import Guest

MAX_SIZE = 256 << 20

_RESTORE = """
if [ -e "$1" ]; then
    git clone --quiet --mirror "$1" "$0/.git"
    rm "$1"
    cd "$0"
    git config core.bare false
    git config --remove-section remote.origin
    git reset -q --hard
else
    git init --quiet --initial-branch main "$0"
    cd "$0"
fi
git config user.name agent
git config user.email agent@localhost
"""
_PACK = """
cd "$0"
rm -f .git/index.lock  # A git that was killed leaves it.
git add --all --force
if ! git diff --cached --quiet || ! git rev-parse -q --verify HEAD > /dev/null; then
    git commit --quiet --allow-empty --no-verify --message "Keep what was not committed"
fi
for stash in $(git stash list --format=%H); do git update-ref "refs/stashes/$stash" "$stash"; done
git bundle create --quiet "$1" --all
git ls-files --stage | sed -n 's/^160000[^\t]*\t//p'
"""


class MemoryProblem(Exception):
    """The message says what was kept, and where."""


class FileStore:
    def __init__(self, path: Path) -> None:
        self._path = path.expanduser().resolve()

    def read(self) -> tuple[bytes, str] | None:
        """The content and its version."""
        if not self._path.exists():
            return None
        return (data := self._path.read_bytes()), hashlib.sha256(data).hexdigest()

    def write(self, data: bytes, over: str | None, suffix: str = "") -> str | None:
        """Returns the new version, or None if the one that is there is not `over`."""
        target = FileStore(path := Path(f"{self._path}{suffix}"))
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{self._path}.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (target.read() or (b"", None))[1] != over:
                return None
            with open(f"{path}.new", "wb") as draft:
                draft.write(data)
                draft.flush()
                os.fsync(draft.fileno())
            os.replace(draft.name, path)
        return hashlib.sha256(data).hexdigest()


class S3Store:
    def __init__(self, url: str, client: Any) -> None:
        self._bucket, _, self._key = url.removeprefix("s3://").partition("/")
        self._s3 = client

    def read(self) -> tuple[bytes, str] | None:
        try:
            found = self._s3.get_object(Bucket=self._bucket, Key=self._key)
        except self._s3.exceptions.NoSuchKey:
            return None
        return found["Body"].read(), found["ETag"]

    def write(self, data: bytes, over: str | None, suffix: str = "") -> str | None:
        place = {"Bucket": self._bucket, "Key": self._key + suffix}
        condition = {"IfMatch": over} if over else {"IfNoneMatch": "*"}
        try:
            return str(self._s3.put_object(Body=data, **place, **condition)["ETag"])
        except self._s3.exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] in (409, 412):
                return None
            raise


class Memory:
    """`s3` is a boto3 client, for a `place` of the form s3://bucket/key."""

    def __init__(self, place: str, folder: str, *, user: str | None = None, s3: Any = None) -> None:
        self._place, self._folder, self._user = place, folder, user
        self._store = S3Store(place, s3) if place.startswith("s3://") else FileStore(Path(place))
        self._bundle = f"{folder}.bundle"
        self._version: str | None = None
        self._last: tuple[bytes, str] | None = None  # That version's content and its HEAD.

    def load(self, guest: Guest) -> None:
        if not (found := self._store.read()):
            self._run(guest, _RESTORE)
            return
        head, _ = _verify(found[0], self._place)
        guest.files.write(self._bundle, found[0], user=self._user)
        self._run(guest, _RESTORE)
        self._version, self._last = found[1], (found[0], head)

    def save(self, guest: Guest) -> None:
        nested = self._run(guest, _PACK).splitlines()
        if len(data := guest.files.read(self._bundle, length=MAX_SIZE + 1)) > MAX_SIZE:
            raise MemoryProblem(f"nothing is saved: the repository is over {MAX_SIZE >> 20} MiB")
        head, commits = _verify(data, "the guest's bundle")
        try:
            self._replace(data, head, commits)
        except MemoryProblem:
            raise
        except Exception as error:  # As when temporary credentials have expired.
            Path(rescue := f"memory-{head[:12]}.bundle").write_bytes(data)
            raise MemoryProblem(f"the store failed ({error}): ours is in {rescue}") from error
        if nested:
            raise MemoryProblem(f"it is saved, but not the repositories inside it: {nested}")

    def _replace(self, data: bytes, head: str, commits: list[str]) -> None:
        if self._last and self._last[1] not in commits:  # The history has been rewritten.
            self._store.write(self._last[0], None, f".before-{self._last[1][:12]}")
        if not (version := self._store.write(data, self._version)):
            self._store.write(data, None, suffix := f".conflict-{os.urandom(4).hex()}")
            raise MemoryProblem(
                f"another sandbox has saved since: ours is in {self._place}{suffix}"
            )
        self._version, self._last = version, (data, head)

    def _run(self, guest: Guest, script: str) -> str:
        words = ["sh", "-ec", script, self._folder, self._bundle]
        if (done := guest.run(words, user=self._user, text=True, timeout=600)).exit_code:
            raise MemoryProblem(f"git failed in the guest: {done.stderr.strip()!r}")
        return str(done.stdout)


def _verify(data: bytes, title: str) -> tuple[str, list[str]]:
    """Its HEAD and all its commits. `git bundle verify` would read only the first lines."""

    def git(*words: str) -> list[str]:
        done = subprocess.run(["git", *words], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise MemoryProblem(f"{title} is corrupt: {done.stderr.strip()[-500:]!r}")
        return done.stdout.split()

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bundle").write_bytes(data)
        git("clone", "--quiet", "--mirror", "bundle", "copy")  # Nothing is checked out here.
        git("--git-dir=copy", "fsck")
        return git("--git-dir=copy", "rev-parse", "HEAD")[0], git(
            "--git-dir=copy", "rev-list", "--all"
        )

"""The tools. Their docstrings are what the model is told."""

import os
import posixpath
import tempfile
from contextlib import suppress
from typing import Annotated, Any

from mcp.server.mcpserver import Image
from pydantic import Field

from vsock_rpc import AsyncGuest, AsyncJob, NoSuchJob

from .session import Session

SHOWN = 8_000  # Bytes from each end of a long output.
MAX_KEPT = 256 << 20
MAX_FILE = 16 << 20
MAX_PICTURE = 5 << 20
MAX_TEXT = 50_000

_OUTPUTS = "/tmp/keelvm-mcp"
_PICTURES = {b"\x89PNG\r\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}

Seconds = Annotated[float, Field(gt=0, le=86400)]
Path = Annotated[str, Field(description="Absolute, or from the shell's current directory.")]
Job = Annotated[str, Field(pattern=r"^job-[0-9a-f]{6}$")]
Label = Annotated[str, Field(min_length=1, max_length=100)]


class Commands:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def run(self, command: str, timeout: Seconds = 120) -> str:
        """Run a bash command, and get its output and exit code.

        The directory, variables and activated environments last from call to call. There is no
        terminal and no stdin. The command is killed after `timeout` seconds. For a server, or
        anything else that keeps running, use start_job.
        """
        shell, tail, size = await self._session.shell(), b"", 0
        with tempfile.SpooledTemporaryFile(1 << 20) as kept:

            def add(data: bytes) -> None:
                nonlocal tail, size
                kept.write(data[: max(0, MAX_KEPT - size)])
                tail, size = (tail + data)[-SHOWN:], size + len(data)

            done = await shell.run(
                command, timeout=timeout, on_stdout=add, on_stderr=add, max_output=0
            )
            kept.seek(0)
            output = kept.read(2 * SHOWN)
            if size > len(output):
                kept.seek(0)
                path = f"{_OUTPUTS}/output-{os.urandom(3).hex()}.log"
                where = (
                    f"All of it is in {path}"
                    if size <= MAX_KEPT
                    else f"The first {MAX_KEPT} bytes are in {path}"
                )
                try:
                    await (await self._session.box()).files.write(path, kept, sync=False)
                except OSError as error:
                    where = f"It could not be kept: {error}"
                output = _cut(output[:SHOWN], tail, size, where)
        ending = (
            f"killed after {timeout:g} s"
            if done.outcome == "timed_out"
            else f"exit code {done.exit_code}"
        )
        ending += "; out of memory" * (done.outcome == "out_of_memory")
        ending += "; the shell has ended, and the next command gets a new one" * done.shell_ended
        return _with_ending(output, ending)

    async def start_job(self, command: str) -> str:
        """Start a bash command in the background, and get its job's id.

        It has the shell's current directory and exported variables.
        """
        box, shell = await self._session.box(), await self._session.shell()
        state = await shell.run(
            'printf "%s\\0" "$PWD"; cat /proc/self/environ', timeout=60, check=True
        )
        workdir, *pairs = state.stdout.split(b"\0")
        env = {name: value for name, _, value in (p.partition(b"=") for p in pairs) if name}
        await box.files.write(_log_of(job := f"job-{os.urandom(3).hex()}"), b"", sync=False)
        words = ["bash", "-c", 'exec bash -c "$0" >> "$1" 2>&1', command, _log_of(job)]
        await box.spawn(words, id=job, detach=True, workdir=workdir, env=env)
        return f"Started {job}. Its output goes to {_log_of(job)}, and read_job shows it."

    async def read_job(self, job: Job, wait: Annotated[float, Field(ge=0, le=3600)] = 0) -> str:
        """Get a job's output since you last read it, and whether it is still running.

        With `wait`, first wait up to that many seconds for the job to end.
        """
        box = await self._session.box()
        handle = await _attach(box, job)
        with suppress(TimeoutError):
            await handle.wait(wait or 0.001)
        info, path = await handle.info(), _log_of(job)
        end = (await box.files.stat(path)).size
        start = min(self._session.read_so_far.get(job, 0), end)
        output = await box.files.read(path, offset=start, length=min(end - start, 2 * SHOWN))
        if end - start > 2 * SHOWN:
            tail = await box.files.read(path, offset=end - SHOWN, length=SHOWN)
            output = _cut(output[:SHOWN], tail, end - start, f"All of it is in {path}")
        self._session.read_so_far[job] = end
        return _with_ending(
            output, f"exit code {info.outcome.exit_code}" if info.outcome else "still running"
        )

    async def stop_job(self, job: Job) -> str:
        """End a job and all that it has started, and get the rest of its output."""
        await (await _attach(await self._session.box(), job)).kill()
        return await self.read_job(job)


class Files:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def read_file(
        self,
        path: Path,
        offset: Annotated[int, Field(ge=1)] = 1,
        limit: Annotated[int, Field(ge=1)] = 2000,
    ) -> Any:
        """Read `limit` lines of a text file from line `offset`, or look at a picture.

        Pictures may be PNG, JPEG, GIF or WebP.
        """
        data = await self._read(path)
        kinds = [kind for mark, kind in _PICTURES.items() if data.startswith(mark)]
        if kinds := kinds or ["webp"] * (data[:4] + data[8:12] == b"RIFFWEBP"):
            if len(data) > MAX_PICTURE:
                raise ValueError(f"The picture has over {MAX_PICTURE >> 20} MiB: scale it down")
            return Image(data=data, format=kinds[0])
        if b"\0" in data:
            raise ValueError(f"{path} is not text or a picture: look at it with a command")
        lines = data.removesuffix(b"\n").split(b"\n") if data else []
        text = b"\n".join(lines[offset - 1 : offset - 1 + limit]).decode(errors="replace")
        if offset == 1 and len(lines) <= limit and len(text) <= MAX_TEXT:
            return text or "[The file is empty.]"
        if offset > len(lines):
            raise ValueError(f"{path} has only {len(lines)} lines")
        last = offset + text[:MAX_TEXT].count("\n")
        cut = ", the last one cut short" * (len(text) > MAX_TEXT)
        return f"{text[:MAX_TEXT]}\n[lines {offset} to {last} of {len(lines)}{cut}]"

    async def write_file(self, path: Path, content: str) -> str:
        """Create a text file or replace it, and any folders on the way."""
        await (await self._session.box()).files.write(path := await self._absolute(path), content)
        return f"Wrote {path}."

    async def edit_file(
        self,
        path: Path,
        old: Annotated[str, Field(min_length=1)],
        new: str,
        replace_all: bool = False,
    ) -> str:
        """Replace exact text in a file. `old` has to occur once, unless `replace_all` is set."""
        data, before, after = (
            await self._read(path := await self._absolute(path)),
            old.encode(),
            new.encode(),
        )
        if (
            b"\r\n" in data
            and b"\r" not in before + after
            and data.count(b"\n") == data.count(b"\r\n")
        ):
            before, after = (text.replace(b"\n", b"\r\n") for text in (before, after))
        if not (count := data.count(before)):
            raise ValueError(f"`old` is not in {path}. Read the file, and copy its text exactly.")
        if count > 1 and not replace_all:
            raise ValueError(
                f"`old` is in {path} {count} times. Give more of its context, or set replace_all."
            )
        await (await self._session.box()).files.write(path, data.replace(before, after))
        return f"Replaced {count} in {path}."

    async def _read(self, path: str) -> bytes:
        box = await self._session.box()
        if (
            len(data := await box.files.read(await self._absolute(path), length=MAX_FILE + 1))
            > MAX_FILE
        ):
            raise ValueError(
                f"{path} has over {MAX_FILE >> 20} MiB: use a command such as grep or sed"
            )
        return data

    async def _absolute(self, path: str) -> str:
        if path.startswith(("/", "~")):
            return path
        done = await (await self._session.shell()).run('printf %s "$PWD"', timeout=60, check=True)
        return posixpath.join(os.fsdecode(done.stdout), path)


class Checkpoints:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def checkpoint(self, name: Label) -> str:
        """Save the whole sandbox: its files, the shell's state and the running jobs.

        It takes seconds, so do it before anything risky. A name that is in use is replaced.
        """
        await self._session.save(name)
        return f"Saved {name!r}."

    async def roll_back(self, name: Label) -> str:
        """Undo all that has happened in the sandbox since a checkpoint. All checkpoints stay."""
        await self._session.restore(name)
        return f"The sandbox is as it was at {name!r}."


async def _attach(box: AsyncGuest, job: str) -> AsyncJob:
    try:
        return await box.attach(job)
    except NoSuchJob:
        known = ", ".join(info.id for info in await box.jobs() if info.id.startswith("job-"))
        raise ValueError(f"There is no {job}. The jobs are: {known or 'none'}.") from None


def _log_of(job: str) -> str:
    return f"{_OUTPUTS}/{job}.log"


def _cut(head: bytes, tail: bytes, size: int, where: str) -> bytes:
    return (
        head + f"\n[{size - len(head) - len(tail)} bytes are left out. {where}]\n".encode() + tail
    )


def _with_ending(output: bytes, ending: str) -> str:
    text = output.decode(errors="replace").removesuffix("\n")
    return f"{text}\n[{ending}]".removeprefix("\n")

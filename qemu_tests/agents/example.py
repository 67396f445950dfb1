"""The README's command, with a small project for it and the servers that it needs."""

import shlex
from contextlib import contextmanager
from types import SimpleNamespace

from keelvm.agents.preparing import DOWNLOADS
from keelvm_build import cache
from qemu_tests import manual
from qemu_tests.agents.installing import VERSIONS, installed
from qemu_tests.agents.model import KEY, model
from qemu_tests.mirrors import packages, server
from tests import repos

COMMAND = (
    'keelvm agent codex "fix the flaky test" --attempts 3'
    ' --setup "pip install -e ." --check "make test"'
)
PASSWORD = "pw-Vn4xQ7sLk2Zr8HcT"
FILES = {
    ".gitignore": ".env\n__pycache__/\n",
    "Makefile": "test:\n\tfor n in 1 2; do PYTHONHASHSEED=$$n python test_tags.py || exit; done\n",
    "pyproject.toml": '[project]\nname = "tags"\nversion = "1.0"\n',
    "src/tags.py": "def unique(words):\n    return list(set(words))\n",
    "test_tags.py": 'from tags import unique\n\nassert unique("abcdefa") == list("abcdef")\n',
}
# What the model does in each attempt. The last does not help.
FIXES = [
    "sed -i 's/list(set(words))/sorted(set(words))/' src/tags.py && git commit -qam 'Sort tags'",
    "sed -i 's/set(words)/dict.fromkeys(words)/' src/tags.py && echo 'In order.' > NOTES",
    "sed -i '1i import time; time.sleep(0.1)' test_tags.py",
]


def environment(folder, **more):
    """With a home that has nothing of the person's who runs this."""
    (folder / "home").mkdir(exist_ok=True)
    ours = {k: v for k, v in manual.environment().items() if k == "PATH" or "KEELVM" in k}
    ours |= {"HOME": str(folder / "home"), "KEELVM_CACHE": str(cache.folder())}
    return ours | {"KEELVM_IMAGE": "default", "TERM": "xterm-256color", "LANG": "C.UTF-8", **more}


@contextmanager
def example(folder):
    """Its `words` are the command's, with the version pinned and the routes to loopback added."""
    installed("codex", folder)
    repos.write(app := repos.make(folder / "tags", FILES), {".env": f"DB_PASSWORD={PASSWORD}\n"})
    with model(folder, *FIXES) as api, server.registry(folder, packages.python_index()) as rule:
        words = shlex.split(COMMAND.replace("codex", f"codex@{VERSIONS['codex']}"))
        words += ["--allow", api.rules["api.openai.com"]]
        words += ["--setup-allow", rule.replace(",ca=", f"{DOWNLOADS[1:]},ca=")]
        env = environment(folder, OPENAI_API_KEY=KEY)
        yield SimpleNamespace(app=app, api=api, words=words, env=env)

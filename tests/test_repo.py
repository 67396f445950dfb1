"""`box.repo`, with a plain service as the guest."""

import os
import shutil
from types import SimpleNamespace

import pytest

from keelvm import RepoError
from keelvm.blocking import Repo
from keelvm.repo import incoming
from keelvm.repo.calls import AsyncRepo
from keelvm.repo.outgoing import UNCOMMITTED
from tests import repos
from tests.repos import branches, commit, fingerprint, git, write
from tests.support import sh


class Labels:
    name = "box"

    def __init__(self):
        self.labels = {}

    async def describe(self):
        return self

    async def update(self, given):
        labels = given["labels"]
        self.labels |= labels


@pytest.fixture
def box(guest, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    handle, clone = Labels(), tmp_path / "guest's clone"
    repo = Repo(AsyncRepo(guest._inner, handle))
    return SimpleNamespace(
        repo=repo,
        clone=clone,
        put=lambda source, **options: repo.put(source, str(clone), **options),
        sh=lambda script: sh(guest, f"set -e; {script}", workdir=str(clone)).strip(),
        other_client=lambda: Repo(AsyncRepo(guest._inner, handle)),
    )


@pytest.fixture
def app(tmp_path):
    return repos.make(tmp_path / "my app")


def test_history_and_changes_go_in_and_the_rest_stays(box, app, caplog):
    git(app, "tag", "--annotate", "v1", "--message=First")
    git(app, "switch", "--quiet", "--create", "private")
    hidden = commit(app, {"plan": "of another branch"})
    git(app, "switch", "--quiet", "main")
    commit(app, {"gone": "x", "d/kept": "y"})
    (app / "gone").unlink()
    write(app, {"a.txt": "two\n", "staged": "s", ".env": "KEY=1", "notes/n": "n", "loose": "l"})
    git(app, "add", "staged")
    git(app, "remote", "add", "origin", "https://me:password@git.example.test/app")
    write(app, {".git/hooks/post-index-change": f"#!/bin/sh\ntouch '{app}/ran'\n"})
    (app / ".git/hooks/post-index-change").chmod(0o755)
    before = fingerprint(app)

    assert box.put(app) == str(box.clone)

    assert fingerprint(app) == before
    inside = {name for name in fingerprint(box.clone) if not name.startswith(".git/")}
    assert inside == {".gitignore", "a.txt", "d/kept", "staged"}
    assert box.sh("cat a.txt; git status --porcelain; git branch --show-current") == "two\nmain"
    assert box.sh("git log --format=%s").splitlines() == [UNCOMMITTED, "Change", "Begin"]
    assert box.sh("git describe").startswith("v1-2-")
    assert box.sh(f"git fsck --strict 2>&1; git cat-file -e {hidden} || echo absent") == "absent"
    assert box.sh("grep -rlE 'password|touch' .git || true") == ""
    assert "2 files and 1 folder (.env, loose, notes). To send one: --include" in caplog.text
    assert box.repo.diff() == ""


def test_the_work_comes_back_as_a_branch_and_nothing_else_changes(box, app):
    write(app, {"a.txt": "mine\n"})
    box.put(app)
    box.sh("echo b > b; git add b; git commit -qm Theirs; echo more >> a.txt; echo 1 > .env")
    box.sh("git config core.fsmonitor evil; git config --unset core.fsmonitor; git tag evil")
    status, before = box.sh("git status --porcelain"), fingerprint(app)

    assert "\n mine\n+more\n" in box.repo.diff()
    assert fingerprint(app) == before
    work = box.repo.fetch("try/1")

    assert (work.files, work.added, work.removed, work.left_behind) == (2, 2, 0, [])
    assert git(app, "rev-parse", "try/1") == work.commit
    subjects = git(app, "log", "--format=%s", "try/1").splitlines()
    assert subjects == ["Uncommitted changes from the sandbox", "Theirs", UNCOMMITTED, "Begin"]
    assert git(app, "ls-tree", "--name-only", "try/1").split() == [".gitignore", "a.txt", "b"]
    changed = {name for name, _ in fingerprint(app).items() ^ before.items()}
    rest = {name for name in changed if not name.startswith(".git/objects/pack/")}
    assert rest == {".git/refs/heads/try/1", ".git/logs/refs/heads/try/1"}
    assert box.sh("git status --porcelain") == status


@pytest.mark.parametrize("name", ["main", "main/x", "old", "-x", "HEAD", "a..b", "a b", "", "a\0"])
def test_a_branch_is_never_overwritten_or_oddly_named(box, app, name):
    git(app, "branch", "old/one")
    box.put(app)
    box.sh("echo b > b")
    before = fingerprint(app)
    with pytest.raises(RepoError, match=r"already|cannot be the name"):
        box.repo.fetch(name)
    assert fingerprint(app) == before


def test_no_change_makes_no_branch(box, app):
    box.put(app)
    assert (box.repo.fetch("none").commit, branches(app)) == (None, ["main"])


def test_a_diff_shows_escape_codes_and_cannot_be_hidden_by_attributes(box, app):
    box.put(app)
    box.sh(r"printf '\033[2Jx\r\377\342\200\256\n' > a.txt; echo '* -diff' > .gitattributes")
    assert "\n+\\x1b[2Jx\\r\\xff\\u202e\n" in box.repo.diff()


@pytest.mark.parametrize("name", [".git", ".GIT", ".."])
def test_a_tree_that_git_would_refuse_from_a_stranger_is_refused(box, app, name):
    box.put(app)
    box.sh(
        "tree=$(printf '100755 blob %s\\thook\\n' $(git rev-parse HEAD:a.txt) | git mktree);"
        f"bad=$(printf '040000 tree %s\\t{name}\\n' $tree | git mktree);"
        "git update-ref HEAD $(git commit-tree -p HEAD -m Bad $bad)"
    )
    before = fingerprint(app)
    for call in (box.repo.diff, lambda: box.repo.fetch("bad")):
        with pytest.raises(RepoError, match=r"commits are refused.*hasDot"):
            call()
    assert fingerprint(app) == before


def test_a_diff_past_the_limit_is_refused(box, app, monkeypatch):
    monkeypatch.setattr(incoming, "MAX_DIFF", 1 << 20)
    box.put(app)
    box.sh("seq 500000 > big")
    with pytest.raises(RepoError, match="more than 1 MiB"):
        box.repo.diff()


def worktree(app):
    git(app, "worktree", "add", "--quiet", "-b", "side", app.parent / "side")
    return app.parent / "side"


def shallow(app):
    commit(app, {"a.txt": "newer\n"})
    git(app.parent, "clone", "--quiet", "--depth=1", app.as_uri(), "shallow")
    return app.parent / "shallow"


def partial(app):
    commit(app, {"a.txt": "newer\n"})
    git(app, "config", "uploadpack.allowFilter", "true")
    git(app.parent, "clone", "--quiet", "--filter=blob:none", app.as_uri(), "partial")
    shutil.rmtree(app)
    return app.parent / "partial"


def detached(app):
    git(app, "switch", "--quiet", "--detach")
    return app


def unborn(app):
    write(new := repos.make(app.parent / "new", {}), {"a.txt": "one\n"})
    git(new, "add", ".")
    return new


def empty(app):
    return repos.make(app.parent / "empty", {})


def sha256(app):
    return repos.make(app.parent / "sha256", None, "--object-format=sha256")


def sparse(app):
    commit(app, {"far/file": "f"})
    git(app, "sparse-checkout", "set", "near")
    return app


def in_a_merge(app):
    git(app, "switch", "--quiet", "--create", "other")
    commit(app, {"a.txt": "theirs\n"})
    git(app, "switch", "--quiet", "main")
    commit(app, {"a.txt": "ours\n"})
    with pytest.raises(Exception, match="exit status 1"):
        git(app, "merge", "other")
    return app


KINDS = [worktree, shallow, partial, detached, unborn, empty, sha256, sparse, in_a_merge]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_checkout_goes_there_and_back(box, app, kind):
    source = kind(app)
    box.put(source)
    if kind is not empty:
        assert (box.clone / "a.txt").read_text() == (source / "a.txt").read_text()
        assert box.sh("git fsck --no-dangling 2>&1; git status --porcelain") == ""
    box.sh("echo new > new")
    work = box.repo.fetch("back")
    assert (work.files, work.added, git(source, "show", "back:new")) == (1, 1, "new")
    git(source, "fsck", "--no-dangling")


def test_the_branch_of_an_unborn_head_is_not_made(box, app):
    box.put(unborn(app))
    box.sh("echo b > b")
    with pytest.raises(RepoError, match="there is a branch main already"):
        box.repo.fetch("main")


def test_a_subfolder_brings_its_whole_repository(box, app):
    commit(app, {"lib/b": "b"})
    write(app, {"lib/new": "n"})
    assert box.put(app / "lib", include=["new"]) == f"{box.clone}/lib"
    assert box.sh("cat a.txt lib/b lib/new") == "one\nbn"


def test_an_included_file_that_is_ignored_reaches_no_commit(box, app, caplog):
    write(app, {"config/git/ignore": "*.key\n"})
    shutil.move(app / "config", app.parent)
    write(app, {".env": "KEY=1", "tls.key": "k", "docs/new.md": "n", "docs/.env": "KEY=2"})
    box.put(app, include=[".env", "*.key", "docs"])
    assert box.sh("cat .env tls.key docs/new.md; echo b > b") == "KEY=1kn"
    box.sh("rm .gitignore; sleep 0.1; echo edited > tls.key")
    assert box.repo.fetch("back").left_behind == ["tls.key"]
    assert git(app, "ls-tree", "-r", "--name-only", "back").split() == ["a.txt", "b", "docs/new.md"]
    assert "sent though git ignores it: .env, tls.key" in caplog.text
    assert not (box.clone / "docs/.env").exists()


def test_a_submodule_goes_in_and_work_in_it_is_named(box, app, caplog):
    library = repos.make(app.parent / "library", {"lib.c": "int x;\n"})
    for name in ("vendor/lib", "unused"):
        git(app, "submodule", "--quiet", "add", library, name)
    git(app, "commit", "--quiet", "--message=Submodules")
    git(app, "submodule", "--quiet", "deinit", "unused")
    write(app, {"vendor/lib/lib.c": "changed"})
    box.put(app)
    assert box.sh("cat vendor/lib/lib.c; git status --porcelain") == "int x;"
    assert "changes in the submodule vendor/lib stay behind" in caplog.text
    assert "submodule unused is not checked out" in caplog.text
    box.sh("echo y >> vendor/lib/lib.c; touch unused/file")
    assert sorted(box.repo.fetch("back").left_behind) == ["unused", "vendor/lib"]


COMMIT = "git -c user.name=a -c user.email=a@example.test commit -q --allow-empty -m x"


@pytest.mark.parametrize(
    ("script", "left"),
    [
        ("git init -q inner; touch inner/file", "inner/"),
        (f"git init -q inner; cd inner; {COMMIT}", "inner"),
        (f"git switch -qc aside; {COMMIT}; git switch -q main", "refs/heads/aside"),
        (f"git switch -qd; {COMMIT}; git tag t; git switch -q main", "refs/tags/t"),
        ("echo x >> a.txt; git stash -q", "refs/stash"),
        ("git worktree add -q --detach ../beside", "beside"),
    ],
)
def test_work_that_no_branch_can_carry_is_named(box, app, caplog, script, left):
    box.put(app)
    box.sh(script)
    [found] = box.repo.fetch("back").left_behind
    assert found.endswith(left)
    assert found in caplog.text


def test_lfs_is_said_to_stay_behind(box, app, caplog):
    commit(app, {".gitattributes": "*.bin filter=lfs\n", "model.bin": "version https://lfs\n"})
    box.put(app)
    assert "LFS's content stays behind, so 1 of the files" in caplog.text


def test_work_survives_a_rewrite_of_the_history_that_it_rests_on(box, app):
    box.put(app)
    git(app, "commit", "--quiet", "--amend", "--message=Rewritten")
    git(app, "reflog", "expire", "--expire=now", "--all")
    git(app, "gc", "--quiet", "--prune=now")
    box.sh("echo b > b")
    assert box.repo.fetch("back").files == 1
    git(app, "fsck", "--strict")


def test_another_client_must_be_in_the_same_repository(box, app, monkeypatch):
    box.put(app)
    box.sh("echo b > b")
    monkeypatch.chdir(repos.make(app.parent / "other", {"x": "x"}))
    with pytest.raises(RepoError, match=f"clone is of {app}"):
        box.other_client().fetch("back")
    monkeypatch.chdir(app)
    assert box.other_client().fetch("back").files == 1


def test_mistakes_are_named_and_change_nothing(box, app, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(app / ".git"))  # As in a hook.
    (tmp_path / "plain").mkdir()
    with pytest.raises(RepoError, match="plain is not in a git repository"):
        box.put(tmp_path / "plain")
    with pytest.raises(RepoError, match="there is no folder"):
        box.put(tmp_path / "absent")
    with pytest.raises(RepoError, match="typo cannot be included"):
        box.put(app, include=["typo"])
    with pytest.raises(RepoError, match="no repository has been put"):
        box.repo.diff(repo=app)
    assert not box.clone.exists()
    box.put(app)
    box.sh("echo work > b")
    with pytest.raises(RepoError, match="is not empty"):
        box.put(app)
    assert os.path.exists(box.clone / "b")

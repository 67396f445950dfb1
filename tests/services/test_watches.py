"""Watching folders."""

import os
import threading

from tests.support import sh


def events(guest, watch, work):
    """All that has happened so far, found by making a last change and reading up to it."""
    guest.files.mkdir(f"{work}/end")
    seen = []
    for event in watch:
        if event.path == f"{work}/end":
            return seen
        paths = [os.path.relpath(path, work) for path in (event.old_path, event.path) if path]
        seen.append((event.kind, *paths))
    raise AssertionError("the watch ended")


def test_the_four_kinds_of_change(guest, work):
    with guest.files.watch(work) as watch:
        sh(guest, "echo x > a; mv a b; rm b", workdir=work)
        expected = [("created", "a"), ("changed", "a"), ("moved", "a", "b"), ("removed", "b")]
        assert events(guest, watch, work) == expected


def test_files_made_at_once_in_a_new_subfolder_are_not_missed(guest, work):
    script = "mkdir -p {1..30}/a/b; for n in {1..30}; do : > $n/a/b/f; done"
    with guest.files.watch(work) as watch:
        sh(guest, script, workdir=work)
        seen = events(guest, watch, work)
    assert {("created", f"{n}/a/b/f") for n in range(1, 31)} <= set(seen)


def test_a_moved_folder_is_still_watched_under_its_new_name(guest, work):
    guest.files.mkdir(f"{work}/in/a/b")
    with guest.files.watch(f"{work}/in") as watch:
        script = "mv a c; : > c/b/f; mkdir -p x/y; mv x z; : > z/y/g; mv c ..; : > ../c/b/h"
        sh(guest, script, workdir=f"{work}/in")
        seen = events(guest, watch, f"{work}/in")
    wanted = {("moved", "a", "c"), ("created", "c/b/f"), ("created", "z/y/g"), ("removed", "c")}
    assert wanted <= set(seen)
    assert ("created", "c/b/h") not in seen


def test_our_own_writes_show_no_temporary_names(guest, work):
    with guest.files.watch(work) as watch:
        guest.files.write(f"{work}/f", "one", mode=0o600)
        guest.files.write(f"{work}/f", "two")
        assert set(events(guest, watch, work)) == {("created", "f"), ("changed", "f")}


def test_without_recursion_subfolders_are_not_watched(guest, work):
    with guest.files.watch(work, recursive=False) as watch:
        sh(guest, "mkdir d; : > d/f", workdir=work)
        assert events(guest, watch, work) == [("created", "d")]


def test_a_watch_ends_with_its_folder_or_when_closed(guest, work):
    guest.files.mkdir(f"{work}/d")
    with guest.files.watch(f"{work}/d") as watch:
        assert watch.poll(0.1) == []
        guest.files.remove(f"{work}/d")
        assert [(event.kind, event.path) for event in watch] == [("removed", f"{work}/d")]
    watch = guest.files.watch(work)
    (closer := threading.Timer(0.2, watch.close)).start()
    assert list(watch) == []
    closer.join()

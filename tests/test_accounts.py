"""Which groups a user gets. The rules are Docker's."""

import pytest

from initd.linux import accounts

FILES = {
    "/etc/passwd": b"root:x:0:0::/root:/bin/sh\napp:x:7:8::/home/app:/bin/sh\n",
    "/etc/group": b"root:x:0:\napp:x:8:\naudio:x:29:app\nstaff:x:50:\n",
}


@pytest.mark.parametrize(
    ("spec", "ids"),
    [
        ("app", (7, 8, (8, 29))),
        ("7", (7, 8, (8, 29))),
        ("1001", (1001, 0, (0,))),
        ("1001:1001", (1001, 1001, (1001,))),
        ("app:staff", (7, 50, (50,))),
        ("app:app", (7, 8, (8,))),
    ],
)
def test_a_users_groups(monkeypatch, spec, ids):
    monkeypatch.setattr(accounts, "read_file", FILES.__getitem__)
    monkeypatch.setattr(accounts, "_version", lambda path: object())
    account = accounts.lookup(spec)
    assert (account.uid, account.gid, account.groups) == ids

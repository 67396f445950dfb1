"""`@FILE`, and the file that `egress log --rules` writes."""

from contextlib import closing

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from keelvm import EgressRecord, SandboxError
from keelvm.config import file, options, rulefiles, rules
from keelvm.egress import recording
from keelvm.home import logfiles


def read(*texts):
    return [str(rule) for rule in options.to_stored({"allow": texts})["allow"]]


def record(host, port=443, *, allowed=True, upstream="https", problem=None):
    return EgressRecord(
        time=0, host=host, port=port, allowed=allowed, upstream=upstream, problem=problem
    )


def test_a_file_reads_as_people_save_it(tmp_path):
    text = "\ufeff# mine\r\n\r\n  A.example.com\t# why\r\nhttps://b.example.com/\r\n*.c.test:22"
    (tmp_path / "rules").write_text(text, newline="")
    expected = ["first.test", "a.example.com", "b.example.com", "*.c.test:22"]
    assert read("first.test", f"@{tmp_path}/rules") == expected


def test_paths_start_at_the_file_that_names_them(tmp_path):
    (folder := tmp_path / "a folder").mkdir()
    trustme.CA().cert_pem.write_to_path(folder / "c#1.pem")
    (folder / "rules").write_text("a.test=127.0.0.1:1,ca=c#1.pem  # ours\n")
    (tmp_path / "vm.toml").write_text('allow = ["@a folder/rules"]')
    [rule] = options.to_stored(file.read(tmp_path / "vm.toml"))["allow"]
    assert rule.ca.strip() == (folder / "c#1.pem").read_text().strip()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"a.test\n\na.test b.test", "line 3: 'a.test b.test' is not a name"),
        (b"a.test, b.test", "line 1: .*a rule of its own"),
        (b"@other", "line 1: a file of rules cannot name another"),
        (b"a.test,ca=missing", "line 1: .*No such file"),
        ("a.test".encode("utf-16"), "save it as UTF-8"),
        (b"#" * (2 << 20), "larger than 1 MiB"),
        (b"".join(b"a%d.test\n" % n for n in range(1001)), "up to 1000 rules"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_mistake_names_the_file_and_the_line(tmp_path, content, reason):
    (tmp_path / "rules").write_bytes(content)
    with pytest.raises(SandboxError, match=f"{tmp_path}/rules.*{reason}"):
        read(f"@{tmp_path}/rules")


def test_only_what_was_reached_becomes_a_rule(tmp_path):
    records = [
        record("b.test"),
        record("b.test", 80),
        record("b.test", problem="it was cut short"),
        record("git.test", 22, upstream="tcp"),
        record("old.test", 80, upstream="http"),
        record("pinned.test", upstream="tls"),
        record("inside.test", allowed=False, problem="it has a private address"),
        record("distrusted.test", allowed=False, problem="the guest closed the connection"),
        record("down.test", problem="cannot be resolved"),
        record("other.test", None, allowed=False, upstream=None),
        record("db.test", 5432, allowed=False, upstream=None),
    ]
    (tmp_path / "rules").write_text(text := recording.rule_file(records))
    assert read(f"@{tmp_path}/rules") == ["b.test", "git.test:22", "http://old.test", "pinned.test"]
    assert "# refused: inside.test\n" in text
    assert "# not reached: distrusted.test\n# not reached: down.test\n" in text
    assert recording.missing_rules(records) == ["other.test", "db.test:5432"]


@given(st.lists(st.sampled_from([*"*.a=,@#:/ \n\r", "tls=pass", "ca=x", "test", "ß"])).map("".join))
def test_a_guests_text_is_read_back_as_that_one_name_or_as_nothing(tmp_path_factory, host):
    path = tmp_path_factory.getbasetemp() / "recorded"
    path.write_text(recording.rule_file([record(host), record(host, allowed=False)]))
    expected = [rules.Rule(name)] if (name := rules.as_name(host)) else []
    assert rulefiles.parse_all([f"@{path}"], rules.parse) == expected
    assert "*" not in path.read_text()


def test_a_log_is_followed_whole_while_its_files_are_replaced(tmp_path):
    lines, found = [b"line %d\n" % number for number in range(200)], []
    with closing(logfiles.follow(tmp_path / "log")) as batches:
        assert next(batches) == b""
        for number, line in enumerate(lines):
            logfiles.append(tmp_path / "log", line, limit=50)
            found += [next(batches)] if number % 3 == 1 else []
    assert b"".join(found) == b"".join(lines)
    with closing(logfiles.follow(tmp_path / "log")) as batches:
        assert next(batches) == logfiles.read(tmp_path / "log")

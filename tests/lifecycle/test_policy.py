"""Each option that names something of the host's, by every way that a server's client has."""

import select
import socket
from unittest.mock import AsyncMock

import pytest

from keelvm import Sandbox, SandboxError
from keelvm.config.options import OPTIONS
from keelvm.home import snapshots
from keelvm.server.e2b.templates.catalog import Catalog
from keelvm.start import mounting
from tests.lifecycle.support import SMALL, start
from tests.lifecycle.team import team
from tests.support import eventually
from vsock_rpc.internal import run_blocking

OFFER = {"allow": ["*.example.test", "own.test=127.0.0.1:1"], "secrets": ["OWN@own.test"]}
# For each option that gives access: what the operator does not offer, and the refusal's words.
ACCESS = [
    ("mounts", ["/usr/share:/host"], "--mount does not offer"),
    ("net", "nat", "has not allowed --net nat"),
    ("allow", ["other.test"], "does not cover"),
    ("allow", ["a.example.test:22"], "does not cover"),
    ("allow", ["a.example.test=127.0.0.1:22"], "does not cover"),
    ("host_proxy", True, "has not allowed --host-proxy"),
    ("secrets", ["OWN@a.example.test"], "for other hosts"),
    ("secrets", ["OWN@own.test,header=x-note"], "for other hosts or headers"),
    ("ports", ["0:80"], "use a forward"),
]
FILES = ["image", "root_disk", "harnesses", "kernel"]
HARMLESS = """
    arch cpus memory disk_size vmm accel privileged docker guest_init run_entrypoint lifetime
    idle_timeout on_idle user labels harness_env pull wait warm cold
"""


@pytest.fixture
def clients(monkeypatch):
    monkeypatch.setenv("OWN", "the-operators")
    monkeypatch.setattr(mounting, "servers", lambda config: [])
    with team(OFFER) as served:
        yield {"": served.operator, "ann+": served.add("ann"), "bo+": served.add("bo")}


def test_every_option_is_classified_here():
    tested = dict.fromkeys(HARMLESS.split(), "nothing") | dict.fromkeys(FILES, "a file")
    tested |= {name: "access" for name, *_ in ACCESS} | {"snapshot": "a snapshot"}
    assert {option.name: option.names for option in OPTIONS} == tested


def refusal(call):
    with pytest.raises(SandboxError) as caught:
        call()
    return str(caught.value)


def e2b_refusal(answer):
    assert answer.status_code == 400, answer.text
    return answer.json()["message"]


@pytest.mark.parametrize(("option", "value", "words"), ACCESS)
def test_what_is_not_offered_gets_one_answer_by_every_way(clients, option, value, words):
    options, answers = {"allow": ["a.example.test", "own.test"]} | {option: value}, set()
    for owner, client in clients.items():
        # The operator has made these on the server itself, or the server once offered more.
        with start(f"{owner}made", **options) as box:
            box.snapshot(f"{owner}saved")
            with Sandbox.connect("made", host=client.host) as remote:
                answers.add(refusal(remote.fork))
                box.pause()
                answers.add(refusal(remote.resume))
        with client.start() as plain:
            if option in ("net", "mounts"):  # A restore keeps the sandbox's own settings.
                answers.add(refusal(lambda plain=plain: plain.restore("saved", cold=True)))
            if option == "allow":
                answers.add(refusal(lambda plain=plain: plain.allow(*value)))
        answers |= {
            refusal(lambda client=client: client.start(**options)),
            refusal(lambda client=client: client.start("made", cold=True)),
            refusal(lambda client=client: client.start(snapshot="saved")),
            e2b_refusal(client.create(templateID="saved")),
        }
    [answer] = answers
    assert words in answer
    assert {info.state for info in Sandbox.list()} == {"paused"}


def test_a_template_gets_what_is_offered_now_and_not_what_it_was_built_under(monkeypatch):
    wide = {"allow": ["other.test"], "host_proxy": True, "ports": ["0:80"]}
    with team(wide) as served:
        ann = served.add("ann")
        made = ann.call("POST", "/v3/templates", json={"name": "app"}).json()
        path = f"/v2/templates/{made['templateID']}/builds/{made['buildID']}"
        ann.call("POST", path, json={"fromImage": "minimal"}).raise_for_status()
        eventually(lambda: ann.call("GET", f"{path}/status").json()["status"] == "ready")
    # As a build with a start command leaves it, which the fake guest cannot run.
    catalog = Catalog()
    [build] = (template := catalog.get("ann+app")).builds
    build.defaults.start = {"command": None, "ready": "true"}
    run_blocking(lambda: catalog.save(template))
    with start(**wide) as box:
        box.snapshot(build.snapshot)
    monkeypatch.setattr("keelvm.server.e2b.starting.share_env", AsyncMock())
    with team() as served:
        ann.url = served.url
        ann.create(templateID="app").raise_for_status()
        [info] = Sandbox.list()
    assert (info.allow, info.host_proxy, info.ports) == ([], False, [])


@pytest.mark.parametrize("option", FILES)
def test_no_file_of_the_servers_can_be_named(clients, option):
    value = ["/etc/passwd"] if option == "harnesses" else "/etc/passwd"
    body = {"options": {"plain": {option: value}}}
    answers = [c.call("POST", "/keelvm/v1/sandboxes/a/start", json=body) for c in clients.values()]
    assert len({e2b_refusal(answer) for answer in answers}) == 1


@pytest.mark.parametrize("image", ["127.0.0.1:{}/a/b", "python:3.13", "named"])
def test_both_apis_refuse_a_pull_in_the_same_words_and_before_any_connection(clients, image):
    answers = set()
    with socket.create_server(("127.0.0.1", 0)) as inner:
        image = image.format(inner.getsockname()[1])
        for client in clients.values():
            answers.add(refusal(lambda client=client: client.start(image=image)))
            made = client.call("POST", "/v3/templates", json={"name": "app"}).json()
            path = f"/v2/templates/{made['templateID']}/builds/{made['buildID']}"
            answers.add(e2b_refusal(client.call("POST", path, json={"fromImage": image})))
        assert not select.select([inner], [], [], 0)[0]
    [answer] = answers
    assert "what its --registry allows" in answer


def test_a_stored_rule_loses_its_private_reach_and_a_given_one_is_refused(clients):
    with start(allow=["a.example.test,private"]) as box:
        box.snapshot("saved")
    with clients[""].start(snapshot="saved"):
        assert Sandbox.list()[0].allow == ["a.example.test"]
    assert "does not cover" in refusal(lambda: clients[""].start(allow=["a.example.test,private"]))


@pytest.mark.parametrize("offered", ["none", "nat"])
def test_denying_everything_takes_the_nic_of_a_snapshot(offered):
    with start(net="nat") as box:
        box.snapshot("saved")
    with team({"net": offered}) as served:
        served.operator.create(
            templateID="saved", network={"denyOut": ["0.0.0.0/0"]}
        ).raise_for_status()
        [info] = Sandbox.list()
    assert (info.net, info.allow, snapshots.read(snapshots.path_of("saved")).machine.nic) == (
        "none",
        [],
        "nat",
    )


def test_a_server_with_a_mount_starts_and_offers_it_read_only(tmp_path, monkeypatch):
    monkeypatch.setattr(mounting, "servers", lambda config: [])
    monkeypatch.delitem(SMALL, "warm")
    with team({"mounts": [f"{tmp_path}:/m:ro"]}) as served:
        served.operator.create().raise_for_status()
        with served.operator.start(mounts=[f"{tmp_path}:/other"]):
            assert sorted(i.mounts[0].split(":")[1] for i in Sandbox.list()) == ["/m", "/other"]
        assert "leave out rw" in refusal(
            lambda: served.operator.start(mounts=[f"{tmp_path}:/m:rw"])
        )

"""The default image's programs trust the gateway, however they come to be started."""

import shlex

import pytest
import trustme

from keelvm import Sandbox
from tests.support import sh
from tests.test_trust import FIRST, IMAGES, der, jks, pem
from tests.upstream import NAMES, upstream

pytestmark = pytest.mark.slow
URL = f"https://{NAMES[0]}"
NODE = f"node -e \"require('https').get('{URL}/hello', r => r.pipe(process.stdout))\""
# pip's own copy of requests goes by certifi's roots, and not by the system's.
REQUESTS = f"from pip._vendor import requests; print(requests.get('{URL}/hello').text, end='')"
PROGRAMS = {
    f"curl -sS {URL}/hello": "hello",
    f"git ls-remote {URL}/repo.git | cut -f2": "refs/heads/main\n",
    f"pip index versions --disable-pip-version-check -i {URL} tiny | sed 1q": "tiny (1.0)\n",
    f"npm view --no-update-notifier --fetch-retries=0 --registry {URL} small version": "1.0.0\n",
    NODE: "hello",
    f'python3 -c "{REQUESTS}"': "hello",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with upstream(tmp_path_factory.mktemp("server")) as state:
        files = {
            "hello": "hello",
            "repo.git/info/refs": f"{'1' * 40}\trefs/heads/main\n",
            "tiny/index.html": '<a href="tiny-1.0-py3-none-any.whl">tiny</a>',
            "small": '{"name": "small", "dist-tags": {"latest": "1.0.0"}, '
            '"versions": {"1.0.0": {"name": "small", "version": "1.0.0"}}}',
        }
        for name, text in files.items():
            (state.files / name).parent.mkdir(parents=True, exist_ok=True)
            (state.files / name).write_text(text)
        yield state


@pytest.fixture(scope="module")
def box(server):
    with Sandbox.start(image="default", allow=[server.rule()]) as box:
        yield box


def test_a_program_that_goes_by_the_hashed_folder_alone_trusts_it(box):
    box.files.write("/tmp/other.pem", trustme.CA().cert_pem.bytes())
    curl = f"env -i curl -sS --cacert /tmp/other.pem {URL}/hello --capath"
    assert sh(box, f"{curl} /etc/ssl/certs") == "hello"
    assert box.run(f"{curl} /tmp").exit_code == 60


def test_every_program_trusts_it_under_sudo_after_the_bundle_is_made_anew(box):
    # With few roots to go through, this takes seconds under emulation and not minutes.
    sh(box, "sed -i '20,$d' /etc/ca-certificates.conf; update-ca-certificates; visudo -c")
    said = {c: sh(box, ["sudo", "sh", "-c", c], user="user", timeout=200) for c in PROGRAMS}
    assert said == PROGRAMS


@pytest.mark.parametrize(
    "way", ["su - user -c", "env -i su user -c", "env -i bash -lc", "sudo -i sh -c"]
)
def test_a_new_environment_has_the_variables_of_a_job(box, way):
    show = "printenv SSL_CERT_FILE CURL_CA_BUNDLE GIT_SSL_CAINFO REQUESTS_CA_BUNDLE"
    assert sh(box, f"{way} {shlex.quote(f'{show}; {NODE}')}") == sh(box, show) + "hello"


def test_configure_and_a_rule_each_replace_the_ca_of_the_other(box, server):
    store = "/opt/java/any/lib/security/cacerts"
    box.files.write(store, jks(IMAGES))
    box.configure(ca=pem(FIRST).decode())
    assert der(FIRST) in box.files.read(store)
    assert box.run(f"curl {URL}/hello").exit_code == 60
    box.allow(server.rule(NAMES[1]))
    assert sh(box, f"curl -sS {URL}/hello") == "hello"
    assert [der(one) in box.files.read(store) for one in (FIRST, IMAGES)] == [False, True]
    assert (
        box.run(
            ["grep", "-rlF", pem(FIRST).splitlines()[1].decode(), "/etc", "/usr/local/share"]
        ).stdout
        == b""
    )

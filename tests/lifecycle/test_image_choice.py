"""Which image a sandbox gets, and that it keeps it."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from keelvm import Sandbox, SandboxError
from keelvm.cli.commands import building
from keelvm.config import file
from keelvm_build import store
from keelvm_build.images import bases, making
from tests.lifecycle.support import start


@pytest.fixture(autouse=True)
def built(host, tmp_path, monkeypatch):
    """The built-in images, as files that hold their names."""
    (folder := tmp_path / "built").mkdir()

    def find(base, arch=None):
        return folder / base.name if (folder / base.name).exists() else None

    def build(base, arch):
        if not find(base):
            (folder / base.name).write_text(base.name)
        return find(base)

    monkeypatch.delenv("KEELVM_IMAGE")
    monkeypatch.chdir(tmp_path)
    with pytest.MonkeyPatch.context() as patch:  # Undone before the fake host's own.
        patch.setattr(making, "base_image", build)
        patch.setattr(making, "built_base_image", find)
        yield folder


def image_of(name="dev", **options):
    with start(name, **options):
        [info] = [info for info in Sandbox.list() if info.name == name]
    return store.path(info.image).read_text()


def test_the_option_wins_over_the_variable_and_that_over_the_default(monkeypatch):
    assert (image_of("a"), image_of("b", image="minimal")) == ("default", "minimal")
    monkeypatch.setenv("KEELVM_IMAGE", "minimal")
    assert (image_of("c"), image_of("d", image="default")) == ("minimal", "default")
    assert image_of("a") == "default"


def test_a_sandbox_keeps_its_image_when_that_is_built_again(built):
    image_of(image="minimal")
    (built / "minimal").write_text("refreshed")
    assert image_of() == image_of(image="minimal") == "minimal"
    with pytest.raises(SandboxError, match="another image than default"):
        image_of(image="default")
    assert not (built / "default").exists()


def test_a_sandbox_whose_record_has_no_name_is_compared_by_content(built):
    image_of(image="minimal")
    record = Path(Sandbox.list()[0].folder, "sandbox.json")
    record.write_text(record.read_text().replace('"minimal"', "null"))
    assert image_of() == image_of(image="minimal") == "minimal"
    assert not (built / "default").exists()


def test_a_file_cannot_pose_as_a_built_in_image():
    Path("default").write_text("a site of nginx's")
    Path("minimal").mkdir()
    assert (image_of("a"), image_of("b", image="minimal")) == ("default", "minimal")
    assert image_of("c", image="default") == "default"
    with pytest.raises(SandboxError, match="default is not a squashfs"):
        image_of(image="./default")


def test_a_config_file_takes_the_name_or_a_file_beside_it(tmp_path):
    (config := tmp_path / "project/vm.toml").parent.mkdir()
    config.write_text('image = "minimal"')
    beside = config.with_name("minimal")
    assert file.read(config) == {"image": "minimal"}
    beside.mkdir()
    assert file.read(config) == {"image": "minimal"}
    beside.rmdir()
    beside.touch()
    assert file.read(config) == {"image": "minimal"}
    config.write_text('image = "./minimal"')
    assert file.read(config) == {"image": beside}


@pytest.mark.parametrize(
    ("words", "source"),
    [
        ("image -p gcc", bases.MINIMAL),
        ("image default -p gcc", bases.DEFAULT),
        ("image minimal", "minimal"),  # It is a folder here.
        ("rootfs", bases.MINIMAL),
        ("rootfs --from default", bases.DEFAULT),
    ],
)
def test_what_a_build_starts_from(monkeypatch, words, source):
    recipes = []
    for module in (making, building.rootfs):
        monkeypatch.setattr(module, "build", lambda recipe, *_: recipes.append(recipe))
    Path("minimal").mkdir()
    Path("out").touch()
    assert CliRunner().invoke(building.build, [*words.split(), "-o", "out"]).exit_code == 0
    assert [recipe.source for recipe in recipes] == [source]

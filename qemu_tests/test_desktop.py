"""The image `desktop` in real VMs, with its viewer in the host's Chromium."""

import io
import shutil
import subprocess
from contextlib import suppress
from urllib.parse import parse_qs

import httpx
import pytest
from PIL import Image, ImageChops, ImageColor
from playwright.sync_api import sync_playwright
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, RedirectResponse
from starlette.routing import Route

from keelvm import DesktopError, Sandbox
from keelvm_build.images import bases, making
from qemu_tests.e2b_api import support as e2b_support
from qemu_tests.support import ARCH
from tests import remote
from tests.support import KEELVM, eventually, sh
from tests.upstream import NAMES, upstream

pytestmark = pytest.mark.timeout(1800)
huge = pytest.mark.huge

TERMINAL_BUTTON = 146, 14
RED, GREEN, BLUE, PINK, YELLOW = "#c81e1e", "#1ec81e", "#1e1ec8", "#c81ec8", "#c8c81e"
STYLE = "<meta charset=utf-8><style>input, button { font-size: 40px; display: block }</style>"
LOGIN = f"""{STYLE}<form method=post><input name=user style="background: {RED}">
<input name=password type=password style="background: {GREEN}">
<button style="background: {BLUE}; width: 200px">.</button></form>"""
ORDER = f"""{STYLE}<form method=post><input name=item style="background: {PINK}">
<button style="background: {YELLOW}; width: 200px">.</button></form>"""
PAD = """<meta charset=utf-8><title>Pad</title><body style="height: 5000px">
<textarea rows=10 cols=80></textarea><script>
seen = [];
for (const kind of ["mousedown", "mouseup", "dblclick"])
  addEventListener(kind, (e) => seen.push([kind, e.button, e.screenX, e.screenY, e.ctrlKey]));
addEventListener("contextmenu", (e) => e.preventDefault());
</script>"""


@pytest.fixture(scope="module")
def image():
    making.base_image(bases.DESKTOP, ARCH)  # Here, since no test's timeout applies.
    return "desktop"


@pytest.fixture
def playwright():
    with sync_playwright() as driver:
        yield driver


@pytest.fixture
def tab(playwright):
    """In the host's Chromium, which can reach nothing but loopback."""
    flags = ["--disable-background-networking", "--no-proxy-server"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
    yield browser.new_page(viewport={"width": 1000, "height": 700})
    browser.close()


def shop(orders):
    async def page(request):
        form = {name: value for name, [value] in parse_qs((await request.body()).decode()).items()}
        if form == {"user": "zoë", "password": "pä$$ wörd"}:
            (answer := RedirectResponse("/", 303)).set_cookie("session", "zoe", secure=True)
            return answer
        if request.cookies.get("session") != "zoe":
            return HTMLResponse(LOGIN)
        if "item" not in form:
            return HTMLResponse(ORDER)
        orders.append(form["item"])
        return HTMLResponse(f'{STYLE}<h1 style="background: {GREEN}">{form["item"]}</h1>')

    return Starlette(routes=[Route("/", page, methods=["GET", "POST"])])


def find(take_picture, colour):
    """The middle of what has that colour, once something has."""

    def look():
        picture = Image.open(io.BytesIO(take_picture())).convert("RGB")
        difference = ImageChops.difference(picture, Image.new("RGB", picture.size, colour))
        mask = difference.point(lambda value: 255 * (value > 8)).convert("L")
        # Shrunk, so that a stray pixel of that colour does not count.
        box = mask.reduce(4).point(lambda value: 255 * (value == 0)).getbbox()
        return box and (2 * (box[0] + box[2]), 2 * (box[1] + box[3]))

    return eventually(look, 300)


def colours_of(png):
    return {colour for _, colour in Image.open(io.BytesIO(png)).getcolors(1 << 24)}


def fill(desktop, colour, text=""):
    find(desktop.screenshot, colour)
    desktop.wait_until_still(2)
    desktop.click(*find(desktop.screenshot, colour))
    desktop.type(text)


@huge
def test_a_login_lasts_through_a_fork_and_a_restore_and_the_viewer_follows(image, tab, tmp_path):
    orders = []
    with (
        upstream(tmp_path, app=shop(orders)) as site,
        Sandbox.start(image=image, allow=[site.rule()]) as box,
    ):
        tab.goto(box.desktop.view_url())
        box.desktop.open(f"https://{NAMES[0]}/")
        fill(box.desktop, RED, "zoë")
        fill(box.desktop, GREEN, "pä$$ wörd")
        fill(box.desktop, BLUE)
        find(tab.screenshot, PINK)
        saved = box.snapshot()
        [copy] = box.fork()
        with copy:
            for desktop, item in ((box.desktop, "crème"), (copy.desktop.scaled(0.5), "東京の抹茶")):
                fill(desktop, PINK, item)
                fill(desktop, YELLOW)
                find(desktop.screenshot, GREEN)
                desktop.wait_until_still(2)
                # The pointer is where the button was.
                assert ImageColor.getrgb(YELLOW) not in colours_of(desktop.screenshot())
            (tmp_path / "copy.png").write_bytes(copy.desktop.screenshot())
        find(tab.screenshot, GREEN)
        tab.screenshot(path=tmp_path / "viewer.png")
        assert orders == ["crème", "東京の抹茶"]

        box.restore(saved)
        field = find(tab.screenshot, PINK)
        for text in ("ignored\n", "by hand\n"):  # At first the person only watches.
            tab.mouse.click(*field)
            box.desktop.wait_until_still(3)
            tab.keyboard.type(text)
            tab.click("button")
        eventually(lambda: orders[2:], 300)
        assert orders[2:] == ["by hand"]
        assert {record.host for record in box.egress_log()} == {NAMES[0]}
        assert "--no-sandbox" not in sh(box, "ps -o args -C chromium")
        Sandbox.remove_snapshot(saved)


@huge
def test_each_action_on_a_remote_host_as_playwright_sees_it(image, playwright):
    with remote.serving() as server, Sandbox.start(image=image, host=server.url) as box:
        desktop = box.desktop
        assert (desktop.size(), desktop.windows(), desktop.clipboard()) == ((1280, 800), [], "")
        browser = playwright.chromium.connect_over_cdp(desktop.devtools_url(), timeout=300_000)
        box.files.write("/tmp/a pad&.html", PAD)
        with browser.contexts[0].expect_page(timeout=300_000) as opened:
            desktop.open("file:///tmp/a pad&.html")
        (page := opened.value).wait_for_selector("textarea", timeout=300_000)
        desktop.wait_until_still(3)

        def sees(expression, expected):
            with suppress(AssertionError):
                eventually(lambda: page.evaluate(expression) == expected, 60)
            assert page.evaluate(expression) == expected

        desktop.click(900, 500, "right", hold="ctrl")
        desktop.drag((900, 600), (1000, 700))
        desktop.click(800, 450, count=2)
        right = [[kind, 2, 900, 500, True] for kind in ("mousedown", "mouseup")]
        dragged = [["mousedown", 0, 900, 600, False], ["mouseup", 0, 1000, 700, False]]
        twice = [[kind, 0, 800, 450, False] for kind in (*["mousedown", "mouseup"] * 2, "dblclick")]
        sees("seen", right + dragged + twice)

        text = "-x <$(id)> \"'\\\nÉé ß привет 😀 " + "".join(chr(0x4E00 + 7 * n) for n in range(60))
        desktop.click(100, 200)
        desktop.type(text[:2])  # Right after the click, which it must not overtake.
        desktop.type(text[2:])
        sees("document.querySelector('textarea').value", text)
        desktop.press("Ctrl+A", "ctrl+c")
        eventually(lambda: desktop.clipboard() == text, 120)
        desktop.set_clipboard("-n 東\n")
        desktop.press("ctrl+v")
        sees("document.querySelector('textarea').value", "-n 東\n")
        desktop.scroll(900, 500)
        sees("scrollY > 0", True)

        assert Image.open(io.BytesIO(desktop.screenshot((5, 6, 70, 80)))).size == (70, 80)
        with pytest.raises(ValueError, match="outside the screen, which is 640 by 400"):
            desktop.scaled(0.5).click(640, 0)
        box.spawn(["xfce4-terminal", "-T", "a\nb 東", "-x", "sleep", "999"], user="user")
        eventually(lambda: len(desktop.windows()) == 2, 120)
        terminal, chromium = desktop.windows()
        assert (terminal.title, chromium.title, chromium.width) == (
            "a\nb 東",
            "Pad - Chromium",
            1280,
        )
        desktop.focus(chromium.id)
        assert [window.focused for window in desktop.windows()] == [True, False]
        page.evaluate("setInterval(() => document.body.bgColor = Date.now() % 999, 100)")
        assert not desktop.wait_until_still(5, timeout=15)


@huge
def test_the_commands_viewer_takes_a_first_character_that_the_keyboard_lacks(image, tab):
    with (
        Sandbox.start(image=image) as box,
        subprocess.Popen([KEELVM, "desktop", box.name], stdout=subprocess.PIPE, text=True) as cli,
    ):
        try:
            tab.goto(cli.stdout.readline().strip())
            read = "touch /tmp/ready; head -n 1 > /tmp/line; mv /tmp/line /tmp/typed"
            box.spawn(["xfce4-terminal", "-x", "sh", "-c", read], user="user")
            eventually(lambda: box.files.exists("/tmp/ready") and box.desktop.windows(), 120)
            box.desktop.wait_until_still(3)
            tab.get_by_text("Watching").wait_for()
            tab.click("button")
            for kind in ("keydown", "keyup"):  # As a French keyboard sends it.
                tab.dispatch_event("canvas", kind, {"key": "é", "code": "Digit2"})
            tab.keyboard.type("a\n")
            eventually(lambda: box.files.exists("/tmp/typed"), 120)
            assert box.files.read_text("/tmp/typed") == "éa\n"
        finally:
            cli.terminate()


@huge
def test_the_panels_terminal_has_the_variables_of_a_gateway_that_came_after_the_desktop(image):
    say = 'echo "$KEY $REQUESTS_CA_BUNDLE $SHELL"'
    with Sandbox.start(image=image, allow=[NAMES[0]], secrets={f"KEY@{NAMES[0]}": "x" * 20}) as box:
        box.desktop.click(*TERMINAL_BUTTON)
        eventually(box.desktop.windows, 120)
        box.desktop.wait_until_still(3)
        box.desktop.type(f"{say} > /tmp/line; mv /tmp/line /tmp/said\n")
        eventually(lambda: box.files.exists("/tmp/said"), 120)
        said = box.files.read_text("/tmp/said")
        assert (said, len(said.split())) == (box.run(say, user="user", text=True).stdout, 3)


@huge
def test_the_desktop_is_up_after_a_cold_boot_too(image):
    Sandbox.start("desk", image=image).stop(force=True)
    with Sandbox.start("desk") as box:
        assert sh(box, "ps -o user= -C xfwm4; xdotool getdisplaygeometry") == "user\n1280 800\n"
    box.remove()


@huge
@e2b_support.SDK_WARNINGS
def test_the_e2b_desktop_sdk(image):
    import e2b_desktop

    with (
        e2b_support.serving("--memory=2G") as server,
        e2b_desktop.Sandbox.create(resolution=(800, 600), **e2b_support.WAIT) as box,
    ):
        assert Image.open(io.BytesIO(box.screenshot())).size == box.get_screen_size() == (800, 600)
        box.left_click(400, 300)
        assert box.get_cursor_position() == (400, 300)
        box.launch("xfce4-terminal")
        shown = "xdotool search --onlyvisible --class xfce4-terminal"
        box.commands.run(f"until {shown}; do sleep 1; done", timeout=300)
        eventually(lambda: "Terminal" in box.get_window_title(box.get_current_window_id()), 120)
        box.write("touch typed")
        box.press("enter")
        eventually(lambda: box.files.exists("typed"), 120)
        box.stream.start()
        host = box.stream.get_url().split("/")[2]
        assert (
            "noVNC" in httpx.get(f"{server.url}/vnc.html", headers={"host": host}, timeout=120).text
        )


def test_an_image_with_no_desktop_says_what_it_lacks(shared):
    with Sandbox.connect("shared") as box:
        for call in (box.desktop.screenshot, lambda: box.desktop.open("about:blank")):
            with pytest.raises(
                DesktopError, match=r"lacks Xtigervnc startxfce4 .* image `desktop`"
            ):
                call()

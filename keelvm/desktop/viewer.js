import KeyTable from "./novnc/core/input/keysym.js";
import RFB from "./novnc/core/rfb.js";

const [state, button, main] = ["#state", "button", "main"].map((s) => document.querySelector(s));
let screen, isConnected = false, hasControl = false;

function show() {
  screen.viewOnly = !hasControl;
  screen.focusOnClick = hasControl;
  // The X server would lose a first character that its keyboard lacks: see keyboard.py.
  if (hasControl && isConnected) screen.sendKey(KeyTable.XK_Shift_L, "ShiftLeft");
  button.textContent = hasControl ? "Only watch" : "Take over";
  button.setAttribute("aria-pressed", hasControl);
  state.textContent = !isConnected ? "Reconnecting" : hasControl ? "You have control" : "Watching";
}

function connect() {
  screen = new RFB(main, new URL("vnc", location).href.replace("http", "ws"));
  screen.scaleViewport = screen.viewOnly = true;
  screen.background = "transparent";
  screen.addEventListener("connect", () => {
    isConnected = true;
    show();
  });
  screen.addEventListener("disconnect", () => {
    isConnected = false;
    show();
    setTimeout(connect, 1000);
  });
}

button.addEventListener("click", () => {
  hasControl = !hasControl;
  show();
  if (hasControl) screen.focus();
});
connect();

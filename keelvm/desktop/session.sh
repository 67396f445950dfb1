# Starts the desktop unless it is up, and returns once it is. $1 is a folder in memory, and
# $2 the text of helper.py.
run=$1
missing=
for program in Xtigervnc startxfce4 dbus-run-session xprop flock; do
    command -v $program > /dev/null || missing="$missing $program"
done
[ -d /usr/lib/python3/dist-packages/Xlib ] || missing="$missing python3-xlib"
[ -z "$missing" ] || { echo "the image lacks$missing" >&2; exit 127; }

has_server() { xprop -root _NET_CLIENT_LIST > /dev/null 2>&1; }
fail() { tail -n 20 "$run/log" >&2; exit 1; }

mkdir -p -m 700 "$run" && exec 9> "$run/lock" && flock 9 || exit
if has_server; then
    [ -S "$run/vnc" ] && exit
    echo "another X server has the display $DISPLAY" >&2
    exit 1
fi

# An earlier session has left these.
rm -f "$run/helper" /tmp/.X0-lock /tmp/.X11-unix/X0 ~/.config/chromium/Singleton*
# On a Unix socket, which no page in the guest's browser can reach.
Xtigervnc "$DISPLAY" -geometry 1280x800 -depth 24 -ac -noreset -nolisten tcp -s 0 \
    -rfbport -1 -rfbunixpath "$run/vnc" -SecurityTypes None -UseBlacklist=0 -AlwaysShared \
    -AcceptSetDesktopSize=0 -SendCutText=0 -Log '*:stderr:0' > "$run/log" 2>&1 9>&- &
until has_server; do
    kill -0 $! 2> /dev/null || fail
    sleep 0.2
done
/usr/bin/python3 -c "$2" "$run" >> "$run/log" 2>&1 9>&- &
# The session may be up before the sandbox has rules or secrets, so each terminal reads theirs.
cat > "$run/shell" <<END
#!/bin/sh
for file in /etc/profile.d/keelvm-ca.sh $run/placeholders; do [ ! -f \$file ] || . \$file; done
SHELL=$SHELL exec $SHELL "\$@"
END
chmod +x "$run/shell"
# A logout is followed by a new session.
while has_server; do
    SHELL=$run/shell dbus-run-session startxfce4
    sleep 1
done >> "$run/log" 2>&1 9>&- &

# The panel and the background are two windows, and are drawn once nothing is left to run.
until xprop -root _NET_CLIENT_LIST | grep -q , && [ -S "$run/helper" ]; do
    has_server || fail
    sleep 0.5
done
idle=0
for _ in $(seq 100); do
    grep -qx 'procs_running 1' /proc/stat && idle=$((idle + 1)) || idle=0
    [ $idle = 4 ] && break
    sleep 0.3
done

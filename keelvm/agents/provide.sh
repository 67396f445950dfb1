# Runs as root on an image that is not the default one. It adds what an agent needs and the image
# lacks, and prints the agent's user and home. $1 is the toolbox, $2 the id of the image's own
# user, $3 the C library's loader, and $4 its folder.
set -eu
tools=$1 uid=$2 loader=$3 libraries=$4 bin=/usr/local/bin
mkdir -p $bin /etc /tmp
chmod 1777 /tmp
[ -s /etc/passwd ] || echo root:x:0:0::/root:/bin/sh > /etc/passwd
[ -s /etc/group ] || echo root:x:0: > /etc/group

has() { command -v "$1" >/dev/null; }
[ -e "$loader" ] || {
    mkdir -p "${loader%/*}" "/${libraries%/*}"
    ln -s "$tools/$libraries/${loader##*/}" "$loader"
    [ -e "/$libraries" ] || ln -s "$tools/$libraries" "/$libraries"
}
[ -e /bin/bash ] || ln -s "$tools/usr/bin/bash" /bin/bash
has rg || ln -s "$tools/usr/bin/rg" $bin/rg
has git || {
    printf '%s\n' '#!/bin/sh' "export GIT_EXEC_PATH=$tools/usr/lib/git-core" \
        "export GIT_TEMPLATE_DIR=$tools/usr/share/git-core/templates" \
        "exec $tools/usr/bin/git \"\$@\"" > $bin/git
    chmod 755 $bin/git
}

account() { grep "$1" /etc/passwd | head -n 1; }
line=
[ "$uid" = 0 ] || line=$(account "^[^:]*:[^:]*:$uid:")
[ "$line" ] || line=$(account '^user:[^:]*:[1-9]')
if [ -z "$line" ]; then
    if [ "$uid" = 0 ]; then
        uid=1000
        while grep -q "^[^:]*:[^:]*:$uid:" /etc/passwd /etc/group; do uid=$((uid + 1)); done
    fi
    line=user:x:$uid:$uid::/home/user:/bin/bash
    printf '\n%s\n' "$line" >> /etc/passwd
    printf '\n%s\n' "user:x:$uid:" >> /etc/group
    [ ! -e /etc/shadow ] || printf '\n%s\n' 'user:*:::::::' >> /etc/shadow
fi
IFS=: read -r name _ uid gid _ home _ <<END
$line
END
mkdir -p "$home"
chown "$uid:$gid" "$home"

if has sudo; then
    mkdir -p /etc/sudoers.d
    echo "#$uid ALL=(ALL:ALL) NOPASSWD: ALL" > /etc/sudoers.d/keelvm-agent
    chmod 440 /etc/sudoers.d/keelvm-agent
else
    # The real one needs the distribution's own PAM.
    cp "$tools/usr/bin/setpriv" $bin/.sudo
    chown "0:$gid" $bin/.sudo
    chmod 4750 $bin/.sudo
    cat > $bin/sudo <<'END'
#!/bin/sh
as=root
while :; do
    case ${1-} in
    -u) as=$2; shift ;;
    -E | -H | -n | -S | -i | -s | --preserve-env | --non-interactive) ;;
    --) shift; break ;;
    -*) echo "sudo: this stand-in has no option $1" >&2; exit 1 ;;
    *) break ;;
    esac
    shift
done
[ $# -gt 0 ] || set -- bash
home=$(grep "^$as:" /etc/passwd | cut -d: -f6)
exec /usr/local/bin/.sudo --reuid="$as" --regid="$(id -g "$as")" --init-groups \
    env HOME="$home" USER="$as" "$@"
END
    chmod 755 $bin/sudo
fi
printf '%s\n' "$name" "$home"

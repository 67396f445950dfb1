# The shell's job. It runs bash on its own stdin, and a new one each time that bash ends.
# Nothing else holds its stdout, so a relay reads that to learn when the job has ended.

[ -n "${BASH_VERSION-}" ] || exit 127
__keelvm_setup=$KEELVM_SETUP
unset KEELVM_SCRIPT KEELVM_SETUP
((SHLVL--))

# The journal is a file with no name. Without one, it goes to our stderr, which costs more.
__keelvm_file=/dev/shm/keelvm-shell-$$-$RANDOM
set -C
exec 9>"$__keelvm_file" && command -p rm "$__keelvm_file"
set +C

__keelvm_ended=
while :; do
    (
        exec 3< <(printf '__keelvm_given=(%q %q)\n%s' \
            "$__keelvm_ended" "${BASH_ENV-}" "$__keelvm_setup")
        BASH_ENV=/proc/self/fd/3 exec -a bash "$BASH"
    ) >/dev/null 2>&1 9>&-
    __keelvm_ended=$?
    # A blank line comes before each line that matters, so this loses nothing.
    read -r || exit
done

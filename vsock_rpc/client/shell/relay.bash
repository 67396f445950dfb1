# A client's relay. What is written to its descriptors 4 and 5 becomes its stdout and stderr.
# It ends at SIGURG, or with the shell's job. Each `cat` stays for as long as it has a writer.

[ -n "${BASH_VERSION-}" ] && hash cat || exit 127
exec 3<"/proc/$KEELVM_SHELL_PID/fd/1" || exit

copy() {
    # Again after a signal, since `pkill cat` is not meant for this one.
    while cat; (($? > 128)); do :; done
} 3<&- 4>&-
exec 4> >(copy 2>/dev/null)
exec 5> >(copy >&2 2>/dev/null)

trap 'exit 0' URG
printf '\377ready\n'
while read -r -u 3; do :; done

# What a new bash reads first. Each command is then `__keelvm_begin`, `eval` and `__keelvm_end`.
#
# Commands can redefine any name and set any option. So the functions are read-only, call each
# builtin as one, and keep their state in arrays, which `set -a` does not export. The shell's own
# stdout and stderr are /dev/null, which takes what `set -x` and `set -v` say about all this.

declare -A __keelvm=([status]=0 [cpu]=0 [running]= [pid]=0)
declare -a __keelvm_text=('') __keelvm_to=(/dev/null) __keelvm_fields=() __keelvm_count=(0)

# A relay's pid may be another process's by now, but only a relay reads the job's stdout.
__keelvm_find_relay() {
    [[ /proc/$1/fd/3 -ef /proc/$PPID/fd/1 ]] && __keelvm_to=/proc/$1/fd && builtin return 0
    __keelvm_to=/dev/null
    builtin return 1
}

__keelvm_record() {
    builtin printf '%s;\n' "$1" >>"/proc/$PPID/fd/9" ||
        builtin printf '%s;\n' "$1" >>"/proc/$PPID/fd/2"
}

# Arguments: the relay's pid, the command's name, whether to check its syntax, and its text. For a
# long text that is empty, and the length follows of what the relay's stdin has.
__keelvm_begin() {
    __keelvm[ended]= __keelvm[running]= __keelvm_text=('' "$4")
    builtin trap '{ \__keelvm_abandon; } 2>/dev/null' URG
    __keelvm_find_relay "$1" || builtin return
    (($# < 5)) || builtin read -r -N "$5" '__keelvm_text[1]' <"$__keelvm_to/0" || builtin return

    # The newest pid and the time tell this command's processes from those of earlier ones.
    IFS=' ' builtin read -r -a __keelvm_fields </proc/loadavg
    __keelvm[pid]=${__keelvm_fields[4]}
    builtin read -r -d ' ' __keelvm_fields </proc/uptime
    ((__keelvm_count[0]++ % 2048)) || >|"/proc/$PPID/fd/9"
    __keelvm_record "begin $2 $$ $__keelvm_fields ${__keelvm[pid]}"

    # A client gives its command up by closing its relay's stdin. This comes after the journal's
    # entry, so a client that gives up and then finds no entry knows that nothing will run.
    __keelvm[running]=1
    if builtin read -t 0 <"$__keelvm_to/0"; then
        __keelvm[running]=abandoned
        builtin return
    fi
    builtin printf -v __keelvm_text %b "${__keelvm_text[1]}"
    if (($3)); then
        __keelvm_text[1]=$__keelvm_text
        # If it fails, it runs again in the command's place, where the client sees the message.
        builtin eval "${__keelvm[check]}" || __keelvm_text=${__keelvm[check]}
    fi
}

# A syntax error inside $( ) ends bash 5.2, or corrupts its heap, so a subshell meets it first.
# That needs extglob, which the command may turn on. In a function, errors would name this file.
__keelvm[no_run]=$'\\builtin shopt -s extglob; \\builtin set -n\n'
__keelvm[check]='(\builtin eval "${__keelvm[no_run]}${__keelvm_text[LINENO=0,1]}") ||
    (\builtin exit 2) && ((1))'

__keelvm_last_status() {
    builtin return "${__keelvm[status]}"
}

__keelvm_abandon() {
    [[ ${__keelvm[running]} == 1 ]] || builtin return 0
    if [[ ! -e $__keelvm_to/0 ]] || builtin read -t 0 <"$__keelvm_to/0"; then
        __keelvm[running]=abandoned
        # At this misuse of `shift`, bash leaves every function, loop and file, and reads its next
        # line. It goes on believing that it is in the trap, and in any trap but DEBUG that would
        # change what a bare `return` gives.
        builtin trap '\builtin trap - DEBUG; \builtin shift 0 0' DEBUG
        builtin :
    fi
}

# Whether a process that is newer than the command may still write to the relay.
__keelvm_left_writers() {
    builtin local __pid="${__keelvm[pid]}" __round __fd
    for __round in 1 2 3 4; do  # One may fork and end while we look.
        IFS=' ' builtin read -r -a __keelvm_fields </proc/loadavg
        ((__pid != __keelvm_fields[4])) || builtin return 1
        ((__pid < __keelvm_fields[4] && __keelvm_fields[4] - __pid < 4096)) || builtin return 0
        while ((__pid < __keelvm_fields[4])); do
            [[ -e /proc/$((++__pid)) ]] || builtin continue
            [[ -r /proc/$__pid/fd ]] || builtin return 0
            for ((__fd = 1; __fd < 20; __fd++)); do  # Bash keeps its copies from 10 up.
                [[ /proc/$__pid/fd/$__fd -ef $__keelvm_to/4 ]] && builtin return 0
                [[ /proc/$__pid/fd/$__fd -ef $__keelvm_to/5 ]] && builtin return 0
            done
        done
    done
    builtin return 0
}

# Arguments: the relay's pid, the command's name, and the token that marks its end.
# If the command has ended the shell, the next bash runs this.
__keelvm_end() {
    builtin local __code="$?" __how=finished __writers=1 __cpu
    if [[ ${__keelvm[ended]} ]]; then
        __code=${__keelvm[ended]} __how=ended __keelvm[status]=0
    else
        [[ ${__keelvm[running]} == 1 ]] || __code=124 __how=abandoned
        __keelvm[status]=$__code __keelvm[running]=
    fi
    __keelvm_record "end $2"
    # After a `[[` with no end, bash takes the next one for a syntax error.
    ((__code != 2)) || builtin eval '[[ a ]]'

    __keelvm_find_relay "$1" || builtin return
    [[ $__how != finished ]] || __keelvm_left_writers || __writers=0
    builtin mapfile -t -d ' ' -s 13 -n 4 __keelvm_fields <"/proc/$$/stat"
    ((__cpu = __keelvm_fields[0] + __keelvm_fields[1] + __keelvm_fields[2] + __keelvm_fields[3]))
    __how="$3 $__how $__code $__writers $((__cpu - ${__keelvm[cpu]}))" __keelvm[cpu]=$__cpu
    builtin printf '\377%s\n' "$__how" >>"$__keelvm_to/5"
    builtin printf '\377%s\n' "$__how" >>"$__keelvm_to/4"
}

readonly -f __keelvm_{find_relay,record,begin,last_status,abandon,left_writers,end}

exec 3<&-
# Output that a lost client no longer reads must not end the shell.
trap '{ \__keelvm_abandon; } 2>/dev/null' PIPE

# From restart.bash: the status of the bash before this one, if any, and the user's own BASH_ENV.
__keelvm[ended]=${__keelvm_given[0]}
BASH_ENV=${__keelvm_given[1]}
unset __keelvm_given
[[ $BASH_ENV ]] || unset BASH_ENV
[[ ! -f ${BASH_ENV-} ]] || source "$BASH_ENV" </dev/null

# Runs one turn of an agent, which needs no client meanwhile. $1 begins the names of this turn's
# files, and $2 is the agent's command. That reads the next two, and has the rest as its arguments.
files=$1 script=$2 PROMPT=$3 RESUME=$4
shift 4
PATH=$PATH:$HOME/.local/bin
trap : INT QUIT
# The kernel would keep work in memory for half a minute, which a crash of the host would lose.
while sync && sleep 5; do :; done </dev/null >/dev/null 2>&1 &
if [ -t 0 ]; then
    (eval "$script")
else
    (eval "$script") > "$files.log" 2>&1
fi
echo $? > "$files.exit"
kill $!
sync

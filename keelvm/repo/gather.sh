# Runs in the guest's clone, whose branches and index it leaves as they are. $1 is the commit
# that was put, if any. It prints a commit with all the work, and then each thing that this lacks.
set -eu
export GIT_CEILING_DIRECTORIES="${PWD%/*}"
git() { command git -c core.quotePath=false -c core.hooksPath=/dev/null "$@"; }

own=$(git rev-parse --absolute-git-dir)
export GIT_INDEX_FILE="$own/keelvm-index.$$"
trap 'rm -f "$GIT_INDEX_FILE"' EXIT
[ ! -e "$own/index" ] || cp -p "$own/index" "$GIT_INDEX_FILE"
git add --all --ignore-errors >&2 || true  # What it cannot add is listed below.
# Ignored files that the user has sent stay out, even if the rule that ignored them has gone.
[ ! -s "$own/keelvm-included" ] || git update-index --force-remove --stdin < "$own/keelvm-included"
tree=$(git write-tree)
tip=$(git rev-parse -q --verify 'HEAD^{commit}' || true)
if [ "$tree" != "$(if [ "$tip" ]; then git rev-parse "$tip^{tree}"; else git mktree </dev/null; fi)" ]; then
    tip=$(git commit-tree ${tip:+-p "$tip"} -m "Uncommitted changes from the sandbox" "$tree")
fi
echo "$tip"

{
    git ls-files --others --exclude-standard
    [ ! -s "$own/keelvm-included" ] || while IFS= read -r path; do
        [ ! "./$path" -nt "$own/keelvm-put" ] || printf '%s\n' "$path"
    done < "$own/keelvm-included"
    git diff-files --name-only --ignore-submodules=none
    # Git does not look into the folder of a submodule that is not checked out.
    git ls-files --stage | sed -n 's/^160000 [0-9a-f]* [0-3].//p' | while IFS= read -r path; do
        [ -e "$path/.git" ] || [ -z "$(ls -A "$path" 2>/dev/null)" ] || printf '%s\n' "$path"
    done
    git for-each-ref --format='%(refname)' ${1:+--no-merged="$1"} ${tip:+--no-merged="$tip"} refs/heads refs/stash refs/tags
    if [ -d "$own/worktrees" ]; then
        git worktree list --porcelain | sed -n '1d; s/^worktree //p'
    fi
} | head -n 20

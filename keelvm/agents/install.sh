# Runs in a throwaway guest, and installs an agent into $1 as the content of its harness.
# The others are npm or pip, the package, its version, its program, and the toolbox's mount.
set -eu
top=$1 installer=$2 package=$3 version=$4 program=$5 toolbox=$6
mkdir -p "$top/bin"
if [ "$installer" = npm ]; then
    npm install --prefix "$top" --no-audit --no-fund --no-package-lock "$package@$version"
    entry=$(readlink -e "$top/node_modules/.bin/$program") || entry=
else
    pip install --target "$top/lib" --progress-bar off "$package==$version"
    entry=$top/lib/bin/$program
fi
[ -f "$entry" ] || { echo "$package has no program $program" >&2; exit 1; }

# The interpreter is the toolbox's if the sandbox has one, and otherwise the default image's.
case $(head -c 100 "$entry" | tr -d '\0' | head -n 1) in
'#!'*node*) run='"$root/usr/bin/node"' ;;
'#!'*python*)
    # With no PYTHONPATH, which the agent would pass on to the repository's own Python.
    load='import runpy, sys; sys.path.insert(0, sys.argv[1]); del sys.argv[:2]'
    run="\"\$root/usr/bin/python3\" -I -c '$load; runpy.run_path(sys.argv[0], run_name=\"__main__\")' $top/lib"
    ;;
*) run= ;;
esac
cat > "$top/bin/$program" <<END
#!/bin/sh
root=; [ ! -d $toolbox ] || root=$toolbox
exec $run '$entry' "\$@"
END
chmod -R a+rX "$top"
chmod 755 "$top/bin/$program"

# Runs dockerd, in a privileged guest. The working folder is the harness's own.
export PATH=$PWD/sbin:$PATH XTABLES_LIBDIR=$PWD/xtables
mkdir -p /run/docker /var/lib/docker
[ -e /var/run ] || ln -s /run /var/run

# Overlays cannot be made on an overlay, so all goes into a folder of the ext4 under it.
if [ "$(stat -f -c %t /var/lib/docker)" = 794c7630 ]; then
    mkdir -p /run/docker/disk
    mount -t ext4 /dev/vda /run/docker/disk
    mkdir -p /run/docker/disk/docker
    mount -o bind /run/docker/disk/docker /var/lib/docker
    umount /run/docker/disk
fi

# Where the client looks for its plugins, and where sudo looks for the client.
link() { [ -L "$2" ] || [ -e "$2" ] || { mkdir -p "${2%/*}" && ln -s "$PWD/$1" "$2"; }; }
for plugin in plugins/*; do link "$plugin" "/usr/local/lib/docker/cli-$plugin"; done
link bin/docker /usr/local/bin/docker

# Below `jobs`, whose limits keep a reserve for PID 1. containerd is not a part of this job, so
# that it outlasts a restart of dockerd, and is there when dockerd stops the containers.
socket=/run/docker/containerd.sock
group=/sys/fs/cgroup/jobs/containerd
mkdir -p $group
if ! grep -q . $group/cgroup.procs; then
    rm -f $socket
    printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' > /run/docker/containerd.toml
    (
        echo 0 > $group/cgroup.procs
        exec setsid containerd --config /run/docker/containerd.toml --address $socket \
            --root /var/lib/docker/runtime --log-level warn
    ) < /dev/null > /run/docker/containerd.log 2>&1 &
    until [ -S $socket ]; do
        kill -0 $! || { cat /run/docker/containerd.log; exit 1; }
        sleep 0.1
    done
fi

(
    until bin/docker --host unix:///run/docker.sock version > /dev/null 2>&1; do sleep 0.5; done
    chmod 666 /run/docker.sock  # For an image whose user is not root.
    touch /run/docker/ready
) &
exec dockerd --containerd $socket --cgroup-parent /jobs/docker --group 0

# Starts buildkitd in a builder that has just booted. $0 is its folder, and $1 the runtime.

# Overlays cannot be made on an overlay, so all goes into a folder of the ext4 under it.
mkdir -p /disk
mount /dev/vda /disk
mkdir -p /disk/filesystems /disk/tmp

export TMPDIR=/disk/tmp BUILDKIT_STEP_LOG_MAX_SIZE=-1 BUILDKIT_STEP_LOG_MAX_SPEED=-1
# In a cgroup of its own, so that it outlasts this job.
mkdir /sys/fs/cgroup/jobs/buildkitd
(
    echo 0 > /sys/fs/cgroup/jobs/buildkitd/cgroup.procs
    exec setsid "$0/buildkitd" --root /disk/buildkit --containerd-worker=false \
        --oci-worker-snapshotter overlayfs --oci-worker-net host --oci-worker-gc=false \
        --oci-worker-binary "$1" --allow-insecure-entitlement network.host \
        --allow-insecure-entitlement security.insecure
) < /dev/null > /run/buildkitd.log 2>&1 &
until grep -qs 'running server' /run/buildkitd.log; do
    kill -0 $! || { cat /run/buildkitd.log >&2; exit 1; }
    sleep 0.1
done

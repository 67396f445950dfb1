# Makes a builder that has just booted ready for one build. The context's tar is on stdin.
# The arguments are the layer ids of the bases, which are mounted at /bases/NUMBER/root.
set -e

# Overlays cannot be made on an overlay, so all goes into a folder of the ext4 under it.
mkdir -p /disk /var/lib/containers
mount /dev/vda /disk
rm -rf /disk/context /disk/result.id
mkdir -p /disk/containers /disk/context /disk/tmp
mount --bind /disk/containers /var/lib/containers
tar --extract --directory /disk/context --no-same-owner --warning=no-timestamp

# buildah looks for this program, though steps on the guest's own network never run it.
mkdir -p /usr/libexec/podman
ln -sf /bin/false /usr/libexec/podman/netavark

# Each base is an image of one empty layer, and the read-only disk goes where its files would be.
# So nothing is unpacked, and no step can change a base.
cat > /etc/containers/storage.conf <<'END'
[storage]
driver = "overlay"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
options.overlay.skip_mount_home = "true"  # That mount would hide ours.
END
number=0
for layer; do
    folder=/var/lib/containers/storage/overlay/$layer/diff
    buildah pull --quiet "docker-archive:/run/bases/$number.tar" > /dev/null
    mount --bind "/bases/$number/root" "$folder"
    number=$((number + 1))
done

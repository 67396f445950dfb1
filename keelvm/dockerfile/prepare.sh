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

# A step trusts the gateway by variables and by files under /dev, which no layer records.
mkdir -p /run/trust
cp /etc/ssl/certs/ca-certificates.crt /run/trust/ca.pem
echo 'Acquire::https::CaInfo "/dev/trust/ca.pem";' > /run/trust/apt.conf
echo 'ca_certificate = /dev/trust/ca.pem' > /run/trust/wgetrc
cat > /run/trust.jq <<'END'
[.process.env[] | split("=")[0]] as $taken
| .process.env += [
    (("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT",
      "NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO") | [., "ca.pem"]),
    ["APT_CONFIG", "apt.conf"], ["WGETRC", "wgetrc"]
    | select(.[0] | IN($taken[]) | not) | "\(.[0])=/dev/trust/\(.[1])"]
| .mounts += [{source: "/run/trust", destination: "/dev/trust", options: ["bind", "ro"]}]
END
cat > /usr/local/bin/crun-with-trust <<'END'
#!/bin/sh -e
for word; do
    if [ "$before" = --bundle ]; then
        jq --from-file /run/trust.jq "$word/config.json" > "$word/changed.json"
        mv "$word/changed.json" "$word/config.json"
    fi
    before=$word
done
exec crun "$@"
END
chmod +x /usr/local/bin/crun-with-trust

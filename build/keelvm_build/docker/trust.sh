# Stands in for the container runtime at $runtime, and has each container trust the gateway.
# Variables and files under /dev do most of that, and no layer records those. Some programs read
# only the system's bundle, so the CA is in that too, until the container has stopped.
set -e

variables='def trusting:
    [.env[]? | split("=")[0]] as $taken
    | .env += [
        (("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT",
          "NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
          "HTTPLIB2_CA_CERTS") | [., "ca.pem"]),
        ["APT_CONFIG", "apt.conf"], ["WGETRC", "wgetrc"]
        | select(.[0] | IN($taken[]) | not) | "\(.[0])=/dev/trust/\(.[1])"];'
mount='{source: "/run/trust", destination: "/dev/trust", options: ["bind", "ro"]}'
bundles='/etc/ssl/certs/ca-certificates.crt /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem
    /etc/ssl/cert.pem /etc/ca-certificates/extracted/tls-ca-bundle.pem
    /var/lib/ca-certificates/ca-bundle.pem'
# Debian's and Alpine's update-ca-certificates run these after they have made the bundle anew.
hooks=/etc/ca-certificates/update.d

edit() {
    file=$1 && shift
    jq "$@" "$file" > "$file.changed"
    mv "$file.changed" "$file"
}

write_files() {
    mkdir -p /run/trust
    echo 'Acquire::https::CaInfo "/dev/trust/ca.pem";' > /run/trust/apt.conf
    echo 'ca_certificate = /dev/trust/ca.pem' > /run/trust/wgetrc
    (echo '# keelvm: begin'; cat /etc/ssl/keelvm.pem; echo '# keelvm: end') > /run/trust/block
    cat > /run/trust/hook <<'END'
#!/bin/sh
bundle=/etc/ssl/certs/ca-certificates.crt
grep -qx '# keelvm: begin' $bundle || cat /dev/trust/block >> $bundle
END
    cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" /run/trust/$$
    chmod -R a+rX /run/trust
    chmod a+x /run/trust/hook
    mv /run/trust/$$ /run/trust/ca.pem
}

# A link in the container's root would be followed in ours.
has_no_link() {
    [ "$1" = "$root" ] || { [ ! -L "$1" ] && has_no_link "${1%/*}"; }
}

# Makes the file $1 the start of each bundle, in place of our earlier block. The time stays.
rewrite_bundles() {
    draft=/run/trust/$$ block='/^# keelvm: begin$/,/^# keelvm: end$/'
    for bundle in $bundles; do
        if has_no_link "$root$bundle" && [ -f "$root$bundle" ]; then
            cat "$1" > $draft && sed "$block d" "$root$bundle" >> $draft &&
                touch -r "$root$bundle" $draft && cat $draft > "$root$bundle" &&
                touch -r $draft "$root$bundle" || :
            rm -f $draft
        fi
    done
}

add() {
    rewrite_bundles /run/trust/block
    if [ -e "$root/etc/debian_version" ] || [ -e "$root/etc/alpine-release" ]; then
        has_no_link "$root$hooks" && mkdir -p -m 755 "$root${hooks%/*}" "$root$hooks" &&
            ln -sfn /dev/trust/hook "$root$hooks/keelvm"
    fi
}

remove() {
    rewrite_bundles /dev/null
    if has_no_link "$root$hooks" && [ -L "$root$hooks/keelvm" ]; then
        rm "$root$hooks/keelvm"
        [ -e "$root/usr/sbin/update-ca-certificates" ] || rmdir "$root$hooks" "$root${hooks%/*}" || :
    fi
}

if [ "$1" = keelvm-remove ]; then
    root=$2
    remove
    exit
fi

for word; do
    if [ "$before" = --bundle ] && [ -e /etc/ssl/keelvm.pem ]; then
        [ -e /run/trust/ca.pem ] || write_files
        root=$(cd "$word" && realpath "$(jq -r .root.path config.json)")
        add 2> /dev/null || :  # Its root may be read-only.
        edit "$word/config.json" --arg us "$0" --arg root "$root" --arg path "PATH=$PATH" "$variables
            (.process |= trusting) | .mounts += [$mount]
            | .hooks.poststop += [{path: \$us, args: [\$us, \"keelvm-remove\", \$root], env: [\$path]}]"
    elif [ "$before" = --process ] && [ -e /run/trust/ca.pem ]; then  # As by `docker exec`.
        edit "$word" "$variables trusting"
    fi
    [ "$word" != run ] || is_waited_for=1
    before=$word
done
[ "$root" ] && [ "$is_waited_for" ] || exec "$runtime" "$@"
# BuildKit takes the step's layer before it deletes the container, and so before that hook runs.
code=0
"$runtime" "$@" || code=$?
remove 2> /dev/null || :
exit $code

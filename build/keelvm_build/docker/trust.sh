# Stands in for the container runtime at $runtime, and has each container trust the gateway.
# It does so by variables and by files under /dev, which no layer records.
set -e

variables='def trusting:
    [.env[]? | split("=")[0]] as $taken
    | .env += [
        (("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT",
          "NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO") | [., "ca.pem"]),
        ["APT_CONFIG", "apt.conf"], ["WGETRC", "wgetrc"]
        | select(.[0] | IN($taken[]) | not) | "\(.[0])=/dev/trust/\(.[1])"];'
mount='{source: "/run/trust", destination: "/dev/trust", options: ["bind", "ro"]}'

edit() {
    jq "$variables $2" "$1" > "$1.changed"
    mv "$1.changed" "$1"
}

write_files() {
    mkdir -p /run/trust
    echo 'Acquire::https::CaInfo "/dev/trust/ca.pem";' > /run/trust/apt.conf
    echo 'ca_certificate = /dev/trust/ca.pem' > /run/trust/wgetrc
    cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" /run/trust/$$
    chmod -R a+rX /run/trust
    mv /run/trust/$$ /run/trust/ca.pem
}

for word; do
    if [ "$before" = --bundle ] && [ -e /etc/ssl/keelvm.pem ]; then
        [ -e /run/trust/ca.pem ] || write_files
        edit "$word/config.json" "(.process |= trusting) | .mounts += [$mount]"
    elif [ "$before" = --process ] && [ -e /run/trust/ca.pem ]; then  # As by `docker exec`.
        edit "$word" trusting
    fi
    before=$word
done
exec "$runtime" "$@"

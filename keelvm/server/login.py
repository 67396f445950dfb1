"""The command that opens a login shell in a guest."""

# /etc/profile sets PATH anew. What the image and the harnesses had in it is put back.
LOGIN_SHELL = r"""
KEELVM_PATH=$PATH KEELVM_SHELL='
    IFS=:
    for folder in $KEELVM_PATH; do
        case :$PATH: in *:"$folder":*) ;; *) lost=$lost$folder: ;; esac
    done
    PATH=$lost$PATH
    unset KEELVM_PATH KEELVM_SHELL
    exec "$SHELL"
' exec "$SHELL" -l -c 'exec sh -c "$KEELVM_SHELL"'
"""

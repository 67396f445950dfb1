"""The commands that open a login shell in a guest."""

# /etc/profile sets PATH anew. This prints it with what the image and the harnesses had in it, which
# is $KEELVM_PATH. That goes behind what a profile has put in front, such as a conda environment.
_MENDED_PATH = """
    IFS=: front= lost=
    for folder in $PATH; do
        case :$KEELVM_PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin: in
            (*:"$folder":*) break ;;
        esac
        front=$front$folder:
    done
    for folder in $KEELVM_PATH; do
        case :$PATH: in (*:"$folder":*) ;; (*) lost=$lost$folder: ;; esac
    done
    printf %s "$front$lost${PATH#"$front"}"
"""
_MEND = f"PATH=$({_MENDED_PATH}); unset KEELVM_PATH"

LOGIN_SHELL = f"""
KEELVM_PATH=$PATH KEELVM_SHELL='{_MEND} KEELVM_SHELL; exec "$SHELL"' \\
    exec "$SHELL" -l -c 'exec sh -c "$KEELVM_SHELL"'
"""
# It runs the command that follows it.
LOGIN_BASH = ("/bin/sh", "-c", f"KEELVM_PATH=$PATH exec bash -lc '{_MEND}; '\"$0\" bash")

"""Git in and out: a private clone in the guest, and its work back as a branch."""

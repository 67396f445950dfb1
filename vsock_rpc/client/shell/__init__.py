"""A bash whose state lasts between commands, made of two ordinary jobs.

    the shell's job     restart.bash ── bash, with setup.bash     stdin: the next command
                                         │                        a file: the journal of commands
    a client's relay    relay.bash ── two pipes, and two `cat`s   stdin: a long command's text
                                                                  output: the command's, and its end

A shell that others can join is a detached job, and the guest drops such a job's unread output. So
each client has a relay, which is a foreground job, and bash opens its pipes through /proc. A relay
serves many commands, since starting one costs more than a command does. It is replaced when a
command leaves something behind that can still write to it.
"""

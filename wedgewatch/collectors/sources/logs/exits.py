"""Exit codes that show a process to have been killed, as Python reports them."""

# Not SIGABRT, which ends a rank whose watchdog timed out, nor SIGTERM, which a launcher sends.
KILLERS = {"-9": "SIGKILL", "-11": "SIGSEGV", "-7": "SIGBUS", "-4": "SIGILL", "-8": "SIGFPE"}

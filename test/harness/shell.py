def after(steps, command):
    """The arguments of a process that runs these shell commands, and then becomes `command`."""
    return ["sh", "-ec", "\n".join([*steps, 'exec "$@"']), "sh", *command]

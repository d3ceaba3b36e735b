from support.engine import engine  # noqa: F401
from support.hosts import ssh_config, sshd  # noqa: F401

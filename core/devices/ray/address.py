"""What can be known of `--ray ADDRESS` without loading Ray."""

import importlib.util
import socket
from urllib.parse import urlsplit

from mpconsole.core.errors import InputError

AUTO = "auto"

_PORTS = {"": 6379, "ray": 10001}
_CONNECT_SECONDS = 5.0


def ray_address(typed: str) -> str:
    """The address as `ray.init` takes it."""
    if typed.strip().lower() == AUTO:
        return AUTO
    scheme, host, port = _parts(typed)
    return f"{scheme and f'{scheme}://'}{f'[{host}]' if ':' in host else host}:{port}"


def check_cluster(typed: str) -> None:
    """Ray itself tries an address for minutes before it gives up."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("--ray needs Ray, which is an extra: pip install ray")
    if (address := ray_address(typed)) == AUTO:
        return
    try:
        socket.create_connection(_parts(typed)[1:], _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"no Ray cluster at {address} ({cause}): start one with `ray start --head`"
        ) from None


def _parts(typed: str) -> tuple[str, str, int]:
    text = typed.strip()
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        if url.hostname and url.scheme in _PORTS:
            return url.scheme, url.hostname, url.port or _PORTS[url.scheme]
    except ValueError:
        pass
    raise InputError(f"--ray takes the head's HOST:PORT, ray://HOST:PORT or auto, not {typed!r}")

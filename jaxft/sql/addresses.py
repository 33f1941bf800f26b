"""Where a database is: a file or a server. A password is split off here, and kept in memory alone."""

import dataclasses
import os
import re
from pathlib import Path
from urllib import parse

from jaxft.errors import UserError

_EXAMPLE = "postgresql://USER@HOST:PORT/DATABASE"
_secrets: dict[str, dict[str, str]] = {}


@dataclasses.dataclass(frozen=True)
class Server:
    url: str
    """Without secrets."""

    @property
    def stem(self) -> str:
        """The database's name."""
        return parse.unquote(parse.urlsplit(self.url).path.lstrip("/")) or "postgres"

    @property
    def secrets(self) -> dict[str, str]:
        """Those that its URL had in this process, by libpq's names."""
        return _secrets.setdefault(self.url, {})

    def absolute(self) -> "Server":
        return self

    def __str__(self) -> str:
        return self.url


Address = Path | Server


def is_remote(text: str) -> bool:
    """Whether it looks like any server's address, and so must not be shown."""
    return bool(re.match(r"\s*[\w+:]+://|.*\b(password|dbname)\s*=", text))


def locate(name: str | os.PathLike[str] | Server) -> Address:
    if not (isinstance(name, str) and is_remote(name)):
        return name if isinstance(name, Server) else Path(name).expanduser()
    # SQLAlchemy adds its driver to the scheme.
    if not (found := re.fullmatch(r"postgres(?:ql)?(?:\+\w+)?://([^/?]*)([^?]*)\??(.*)", name.strip())):
        raise UserError(f"A database must be a SQLite or DuckDB file, a .sql dump, or {_EXAMPLE}.")
    authority, path, query = found.groups()
    if (
        "@" in path
        or re.match(r"[^=]*@", query)
        or ("@" in query and not path and "@" not in authority and ":" in authority)
    ):
        raise UserError("In the database's URL, write a password's / as %2F and its ? as %3F.")
    credentials, at, hosts = authority.rpartition("@")
    user, _, password = credentials.partition(":")
    secrets, kept = {"password": parse.unquote(password)} if password else {}, []
    for option in filter(None, query.split("&")):
        key, _, value = map(parse.unquote, option.partition("="))
        if re.search("password|secret|_key$", key, re.I):
            secrets[key] = value
        else:
            kept.append(option)
    user = user.replace("@", "%40")
    server = Server(f"postgresql://{user}{at if user else ''}{hosts}{path}{'?' * bool(kept)}{'&'.join(kept)}")
    server.secrets.update(secrets)
    return server

"""Which parts of a URL are secret, and text without them."""

import re
from dataclasses import dataclass

BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs")
WEB_SCHEMES = ("http", "https")
LOST_SLASH = r"(?:s3a?|gc?s|abfss?|az|memory|https?|s?ftp|ssh|smb|hf):[/\\](?!/)"
"""The start of a URL that has been through `pathlib.Path`."""

# The driver takes a '?' for a character of a name.
_LITERAL_SCHEMES = (*BUCKET_SCHEMES, "abfs", "abfss", "az", "memory", "hf", "file", "local")
# A lone name before '@' is a container, a repository or a login. Anywhere else it may be a token.
_NAMING_SCHEMES = (
    *("abfs", "abfss", "az", "adl", "wasb", "wasbs", "oci", "ocilake", "hf", "git", "github"),
    *("sftp", "ssh", "ftp", "smb", "hdfs", "arrow_hdfs", "webhdfs", "root", "memory", "file", "local"),
)
_START = rf"(?:[A-Za-z][A-Za-z0-9+.-]+://|{LOST_SLASH})"
_HOST_AND_PORT = re.compile(r"(\[[0-9A-Fa-f:.%]*\]|[^:]*)(:[0-9]{0,5})?")
_SETTINGS = re.compile(r"\?[^\s/=?]+=[^\s'\"]*")
_URL_IN_TEXT = re.compile(rf"(?<![A-Za-z0-9]){_START}(?:[^\s/@:]*:(?![0-9]*\s)(?:(?!://)[^@\n])*@)?\S*")
_AFTER_A_URL = "'\":,.)>]"


@dataclass(frozen=True, repr=False)
class Url:
    """A URL in the parts that `start + login + address + query` puts together again."""

    start: str
    """Such as `https://`."""
    login: str
    """`name@`, `name:password@` or nothing."""
    address: str
    query: str
    """With its `?`, or nothing."""
    is_ambiguous: bool = False
    """Whether an `@` could belong to the path as well as to the login. `login` then reaches to the last one."""

    @classmethod
    def parse(cls, url: str) -> "Url":
        start = match[0] if (match := re.match(_START, url)) else ""
        scheme, rest = start.partition(":")[0].lower(), url[len(start) :]
        length, is_ambiguous = _measure_login(scheme, rest)
        login, rest = rest[:length], rest[length:]
        if scheme in _LITERAL_SCHEMES:
            query = _SETTINGS.search(rest)
        else:
            query = re.search("[?#]." if scheme in WEB_SCHEMES else r"\?.", rest)
        end = query.start() if query else len(rest)
        return cls(start, login, rest[:end], rest[end:], is_ambiguous)

    @property
    def scheme(self) -> str:
        return self.start.partition(":")[0].lower()

    @property
    def name(self) -> str:
        return self.login[:-1].partition(":")[0]

    @property
    def password(self) -> str:
        return self.login[:-1].partition(":")[2]

    @property
    def shown_start(self) -> str:
        """What stands before the address when the URL is shown."""
        # Web services also take a token as the name, with any password.
        is_plain = self.scheme in _NAMING_SCHEMES or (self.password and self.scheme not in WEB_SCHEMES)
        return f"{self.start}{self.name}@" if self.name and is_plain else self.start

    @property
    def secrets(self) -> list[str]:
        return [self.password, self.query[1:], self.name if self.shown_start == self.start else ""]

    def __repr__(self) -> str:
        return self.shown_start + self.address


def without_credentials(text: str) -> str:
    """Remove the token, the password and the query from a URL, or from a message that may quote some."""

    def shown(match: re.Match[str]) -> str:
        url = match[0].rstrip(_AFTER_A_URL)
        return repr(Url.parse(url)) + match[0][len(url) :]

    return _SETTINGS.sub("", _URL_IN_TEXT.sub(shown, text)) if re.search(_START, text) else text


def _measure_login(scheme: str, rest: str) -> tuple[int, bool]:
    """The length of the login at the start of `rest`, and whether that is in doubt."""
    authority = re.split("[/?#]", rest)[0]
    host, later = authority.rpartition("@")[2], rest[len(authority) :]
    if "@" in later and not _is_host(scheme, host):  # so a '/', '?' or '#' in the password has cut it short
        return rest.rindex("@") + 1, sum("@" in segment for segment in later.split("/")) > 1
    if "@" in later and re.fullmatch("[^@]{2,}:", authority):  # a host without its port, or a password after a name
        return rest.rindex("@") + 1, True
    return authority.rfind("@") + 1, False


def _is_host(scheme: str, text: str) -> bool:
    if scheme in BUCKET_SCHEMES:  # a bucket has no port, and an access point has many colons
        return ":" not in text or text.startswith("arn:")
    return _HOST_AND_PORT.fullmatch(text) is not None

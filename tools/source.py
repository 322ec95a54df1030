"""Where a reader gets the book: its repository, or else an archive among the site's files."""

import re
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import yaml
from docutils.nodes import make_id

from d2py.utils.file import atomic_write

NAME = "d2py-tvm"
ARCHIVE = f"{NAME}.tar.gz"
#: The line of a page that the site replaces with the commands that fetch the book.
MARKER = "<!-- the book's address -->"
# The book's files where git cannot list them, as in a copy unpacked from the archive.
_SOURCES = [
    *("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "LICENSE", "Makefile", ".gitignore"),
    *("_config.yml", "_toc.yml", "pyproject.toml", "requirements.txt", "set_env.py"),
    *(f"{folder}/**/*.py" for folder in ("d2py", "tools", "tests", "benchmarks")),
    *("d2py/book/*.cpp", "d2py/book/matplotlibrc", "tools/*.json", "benchmarks/results/*"),
    *("doc/**/*.md", "doc/**/*.csv", "doc/_static/*", ".ci/*", ".github/workflows/*"),
]


@dataclass(frozen=True)
class Source:
    """The addresses of the repository and of the published site. Either may be empty."""

    repository: str = ""
    branch: str = "main"
    site: str = ""

    @classmethod
    def find(cls) -> "Source":
        """From _config.yml. Where that names no repository, it is git's remote `origin`."""
        config = yaml.safe_load(Path("_config.yml").read_text("utf-8"))
        setting = config.get("repository", {})
        repository = web_address(setting.get("url") or _git("remote", "get-url", "origin").strip())
        site = config.get("html", {}).get("baseurl") or ""
        return cls(repository, setting.get("branch") or "main", site.rstrip("/"))

    @property
    def provider(self) -> str:
        """The kind of host, if it is one whose addresses the theme knows."""
        host = urlsplit(self.repository).hostname or ""
        return next((name for name in ("github", "gitlab") if name in host), "")

    def page_address(self, path: str, anchor: str) -> str | None:
        """Where anyone can read the page `path`, such as "doc/index.md"."""
        if self.site:
            return f"{self.site}/{path.removesuffix('.md')}.html#{make_id(anchor)}".rstrip("#")
        if self.provider:
            return f"{self.repository}/blob/{self.branch}/{path}#{anchor}".rstrip("#")
        return None

    def commands(self, page: str) -> str:
        """Markdown for the page `page`, which shows how to get a checkout."""
        if self.repository:
            return f"```bash\ngit clone {self.repository} {NAME}\ncd {NAME}\n```"
        link = f'<a href="{"../" * page.count("/")}{ARCHIVE}" download>{ARCHIVE}</a>'
        return f"Download {link}, and unpack it:\n\n```bash\ntar xf {ARCHIVE}\ncd {NAME}\n```"


def web_address(remote: str) -> str:
    """A git remote as a browser's address, with no user name or token. Empty for a local one."""
    ssh = re.fullmatch(r"(?:[^@/]+@)?([\w.-]+):(?!//)(.+)", remote)
    parts = urlsplit(f"ssh://{ssh[1]}/{ssh[2].lstrip('/')}" if ssh else remote)
    if "." not in (parts.hostname or "") or parts.scheme == "file":
        return ""
    is_web = parts.scheme in ("http", "https")
    host = parts.netloc.rpartition("@")[2] if is_web else parts.hostname
    path = parts.path.rstrip("/").removesuffix(".git")
    return f"{parts.scheme if is_web else 'https'}://{host}{path}"


def write_archive(site: Path) -> None:
    """Pack the book's own files. Whatever else lies in the checkout is not for publishing."""

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with atomic_write(site / ARCHIVE) as draft, tarfile.open(draft, "w:gz") as archive:
        for file in _own_files():
            archive.add(file, f"{NAME}/{file.as_posix()}", filter=anonymous)


def _own_files() -> list[Path]:
    if tracked := _git("ls-files", "-z"):
        files = [Path(name) for name in tracked.split("\0")]
    else:
        found = (file for pattern in _SOURCES for file in sorted(Path().glob(pattern)))
        files = [file for file in found if ".ipynb_checkpoints" not in file.parts]
    return [file for file in files if file.is_file()]


def _git(*arguments: str) -> str:
    """What git prints, or nothing if the book is not a checkout of its own."""
    if not Path(".git").exists() or not shutil.which("git"):
        return ""
    return subprocess.run(["git", *arguments], capture_output=True, text=True).stdout

"""Fail if a page of the built site links to a file or an anchor that is not there: check_links.py SITE."""

import sys
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup


@cache
def parsed(page):
    return BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser")


def broken_links(site):
    for page in sorted(site.rglob("*.html")):
        for tag in parsed(page).select("[href], [src]"):
            link = urlsplit(tag.get("href") or tag.get("src") or "")
            if link.scheme or link.netloc:
                continue
            folder = site if link.path.startswith("/") else page.parent
            target = (folder / unquote(link.path).lstrip("/")).resolve() if link.path else page
            unrendered = target.suffix in {".ipynb", ".qmd"}
            anchor = unquote(link.fragment)
            if unrendered or not target.exists() or (anchor and not parsed(target).find(id=anchor)):
                yield f"{page.relative_to(site)}: {link.geturl()}"


if __name__ == "__main__":
    site = Path(sys.argv[1]).resolve()
    faults = list(broken_links(site)) if (site / "search.json").exists() else ["the site has no search index"]
    sys.exit("Broken links:\n" + "\n".join(faults) if faults else 0)

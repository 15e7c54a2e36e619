"""--download: a named data set's archives, from their official addresses."""

import shutil
import urllib.request
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path

from tqdm import tqdm

from support.files import InputError


def download(archives: dict[str, str], root: Path) -> None:
    """Fetch each folder's ZIP from its address. ROOT/folder appears only once it is whole."""
    for name, address in archives.items():
        if (root / name).exists():
            continue
        scratch = root / f".partial-{name}"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        by_hand = f"fetch that file yourself and unpack it into {root}."
        try:
            with urllib.request.urlopen(address, timeout=60) as reply:
                if reply.headers.get_content_type() == "text/html":
                    raise InputError(
                        f"{address} gives a web page, not an archive. Please {by_hand}"
                    )
                bar = tqdm.wrapattr(reply, "read", total=reply.length, desc=name)
                with bar as stream, (scratch / "archive.zip").open("wb") as file:
                    shutil.copyfileobj(stream, file)
            # A ZIP's index is its last part and each entry has a CRC, so a cut file fails here.
            with zipfile.ZipFile(scratch / "archive.zip") as archive:
                for entry in tqdm(archive.infolist(), "unpacking", unit="file", leave=False):
                    archive.extract(entry, scratch / "content")
            inner = scratch / "content" / name
            (inner if inner.is_dir() else inner.parent).rename(root / name)
        except (OSError, HTTPException, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"The download of {address} failed or was cut short ({error}). Run the command "
                f"again, or {by_hand}"
            ) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

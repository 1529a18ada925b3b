"""python -m shoal.common.job.upload FOLDER URL

A process of its own, because it runs after the script has ended, when that interpreter can no
longer start the threads that object-store clients need.
"""

import sys
from pathlib import Path

from shoal.common.job.output import open_filesystem


def main(folder: str, url: str) -> None:
    try:
        filesystem, root = open_filesystem(url)
        for path in Path(folder).rglob("*"):
            if path.is_file():
                target = f"{root}/{path.relative_to(folder)}"
                filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
                filesystem.put_file(str(path), target)
    except Exception as error:  # Each file system has errors of its own.
        sys.exit(f"shoal: cannot upload {folder} to {url}: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])

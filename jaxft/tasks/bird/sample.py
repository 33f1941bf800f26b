"""Builds the embedded sample, which ships as SQL text, into a folder with BIRD's layout."""

import contextlib
import json
import sqlite3
from pathlib import Path

from jaxft import cache, storage

SOURCE = Path(__file__).parent / "sample_data"


def sample_folder() -> Path:
    paths = [*SOURCE.glob("*.sql"), SOURCE / "train.json", SOURCE / "dev.json"]
    texts = {path.name: path.read_text(encoding="utf-8") for path in paths}
    folder = cache.cache_folder("bird/sample") / cache.digest(texts)
    if folder.is_dir():
        return folder
    with storage.staged_folder(folder, replace=False) as staging:
        for split in ("train", "dev"):
            questions = texts[f"{split}.json"]
            storage.write_text(staging / split / f"{split}.json", questions)
            for db_id in {record["db_id"] for record in json.loads(questions)}:
                database = staging / split / f"{split}_databases" / db_id / f"{db_id}.sqlite"
                database.parent.mkdir(parents=True)
                with contextlib.closing(sqlite3.connect(database)) as connection:
                    connection.executescript("PRAGMA synchronous = OFF;\n" + texts[f"{db_id}.sql"])
    return folder

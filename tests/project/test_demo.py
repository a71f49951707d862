"""The program behind `make demo`, run as a user runs it."""

import os
import re
import subprocess
import sys
import unicodedata

import pytest

from tests.harness import ROOT

TEXT = (
    "Le café est prêt. Le café du matin réveille la ville entière, et la crème fraîche attend déjà sur la table.\n"
    "Après le déjeuner, les élèves préfèrent un café très léger à côté de la fenêtre, avec de la crème.\n"
)


def demo(*args, encoding="utf-8"):
    command = [sys.executable, "-m", "examples.digest", *map(str, args)]
    env = os.environ | {"COLUMNS": "200", "PYTHONIOENCODING": encoding}
    return subprocess.run(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8")


def rows(done):
    assert done.returncode == 0, done.stderr
    cells = re.findall(r"^│(.*)│(.*)│(.*)│$", done.stdout, re.MULTILINE)
    return {name.strip(): (words.strip(), keywords.strip()) for name, words, keywords in cells}


def test_it_digests_the_docs_with_no_server():
    done = demo()
    pages = len(list((ROOT / "docs").rglob("*.md")))
    assert rows(done)
    assert f"{pages}/{pages}" in done.stdout
    assert f"Tasks run before the pause: {pages + 1}. On resume: 0. Run twice: 0." in done.stdout


def test_it_runs_on_real_workers(fleet, tmp_path):
    (tmp_path / "bees.txt").write_text("Bees make honey. Honey feeds bees, and bees feed flowers.")
    (tmp_path / "rain.md").write_text("# Rain\n\nRain feeds flowers.")
    fleet.start_worker(include=["examples.digest"])
    done = demo(tmp_path)
    assert rows(done) == {"bees.txt": ("10", "bees, honey, feed, make"), "rain.md": ("4", "rain, feeds, flowers")}
    assert "Paused: Publish the digest (files: 2, words: 14)?" in done.stdout
    assert "Tasks run before the pause: 3. On resume: 0. Run twice: 0." in done.stdout
    assert "embedded" not in done.stderr


def test_files_read_the_same_however_they_were_saved_or_named(tmp_path):
    saved = {f"{encoding}.txt": TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")}
    saved["CRLF.TXT"] = TEXT.replace("\n", "\r\n").encode()
    saved["coloured.txt"] = f"\x1b[32m{TEXT}\x1b[0m".encode()
    saved["decomposed.md"] = unicodedata.normalize("NFD", TEXT).encode()
    saved["[bold]:smile:.md"] = saved["\x1b[2J.md"] = TEXT.encode()
    for name, data in (saved | {"empty.txt": b"", "picture.txt": b"\x89PNG\r\n\x1a\n" + bytes(range(32)) * 9}).items():
        (tmp_path / name).write_bytes(data)
    done = demo(tmp_path)
    names = saved.keys() - {"\x1b[2J.md"} | {r"'\x1b[2J.md'"}
    assert rows(done) == dict.fromkeys(names, ("40", "café, crème, après, attend")) | {"empty.txt": ("0", "")}
    assert "Skipped picture.txt: it is not text." in done.stderr


def test_a_terminal_that_lacks_a_letter_still_gets_the_digest(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    done = demo(tmp_path, encoding="ascii")
    assert done.returncode == 0, done.stderr
    assert "caf?, cr?me" in done.stdout


@pytest.mark.parametrize(("folder", "words"), [(".", "has no text files"), ("missing", "does not exist")])
def test_a_folder_without_text_gets_a_plain_message(tmp_path, folder, words):
    done = demo(tmp_path / folder)
    assert done.returncode != 0
    assert words in done.stderr
    assert "Traceback" not in done.stderr

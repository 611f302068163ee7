"""The manual is true: its code runs, its commands parse and its links lead somewhere."""

import inspect
import json
import re
import shlex
import sys

import pytest

import memsafe
from memsafe import _cli
from tests.launching import launch, needs
from tests.scripts import ROOT
from tests.warm import FRAMEWORKS

PAGES = {path.relative_to(ROOT).as_posix(): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

# One process for all pages, to import torch once. A page's blocks share a namespace and a folder.
RUNNER = """
import json, multiprocessing, os, sys, tempfile, traceback, types
multiprocessing.set_start_method("fork")
errors, top = {}, os.getcwd()
for page, source in json.load(open("pages.json")).items():
    os.chdir(tempfile.mkdtemp(dir=top))
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    try:
        exec(compile(source, page, "exec"), vars(main))
        errors[page] = ""
    except BaseException:
        errors[page] = traceback.format_exc()
json.dump(errors, open(os.path.join(top, "errors.json"), "w"))
"""
UNINSTALL = """
__import__("memsafe").uninstall()
"""


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text_of(page), re.MULTILINE | re.DOTALL)


def prose_of(path):
    return re.sub(r"^```.*?^```$", "", path.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


# The pages on Ray and S3 need servers, so `tests/executors/on_ray.py` and `tests/test_s3.py` run them.
WITH_CODE = [page for page in PAGES if blocks(page, "python") and page not in ("docs/ray.md", "docs/s3.md")]


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    # An `install()` in one block must not reach the next, which is a program of its own.
    sources = {page: UNINSTALL.join([UNINSTALL, *blocks(page, "python")]) for page in WITH_CODE}
    (folder / "pages.json").write_text(json.dumps(sources))
    launch(folder, "-c", RUNNER, imported=FRAMEWORKS)
    return json.loads((folder / "errors.json").read_text())


@needs("accelerate")
@pytest.mark.skipif(sys.platform != "linux", reason="the blocks are fragments with no guard, so workers must be forked")
@pytest.mark.parametrize("page", WITH_CODE)
@pytest.mark.slow
def test_the_code_on_a_page_runs(page, errors):
    assert not errors[page], errors[page]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_the_commands_on_a_page_have_real_flags_and_scripts(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        for command in re.split(r" \| ", line):
            words = shlex.split(re.sub(r" \d?[<>].*", "", command), comments=True)
            if "memsafe" in words[:-1] and words[0] in ("memsafe", "python", "torchrun"):
                assert _cli.parse(words[words.index("memsafe") + 1 :]).execute
            for word in words:
                assert not word.startswith(("benchmarks/", "examples/", "tests/")) or (ROOT / word).exists(), word


@pytest.mark.parametrize("page", PAGES)
def test_the_links_on_a_page_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(PAGES[page])):
        name, _, anchor = target.partition("#")
        path = PAGES[page].parent / name if name else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], target


def test_every_public_name_and_every_page_is_listed():
    assert [name for name in memsafe.__all__ if f"`{name}" not in text_of("docs/api.md")] == []
    linked = text_of("README.md") + text_of("docs/benchmarks.md").replace("](", "](docs/")
    assert [page for page in PAGES if page != "README.md" and f"]({page}" not in linked] == []


@pytest.mark.parametrize("name", ["DataLoader", "Monitor", "find_batch_size", "profile", "recommend", "tensor_budget"])
def test_every_argument_is_listed(name):
    page = text_of("docs/api.md")
    listing = page if name == "DataLoader" else re.search(rf"`{name}\(.*?`", page)[0]
    arguments = inspect.signature(getattr(memsafe, name)).parameters
    assert [each for each in arguments if not re.search(rf"[`(* ]{each}[`=,)]", listing)] == []


@pytest.mark.parametrize("command", _cli._SUBCOMMANDS)
def test_every_flag_is_listed_under_its_command(command, capsys):
    with pytest.raises(SystemExit):
        _cli.parse([command, "--help"])
    entries = "\n".join(re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE))
    flags = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", entries)) - {"-h", "--help"}
    section = text_of("docs/cli.md").split(f"## `memsafe {command}`\n")[1].split("\n## ")[0]
    assert flags
    assert [flag for flag in flags if f"`{flag}" not in section] == []

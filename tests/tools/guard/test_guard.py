"""What the table of scripts cannot show: other platforms and libraries, files of every form, and hostile sizes."""

import codecs
import textwrap

import pytest

from memsafe import check_main_guard
from tests.tools.guard.table import marked_lines

IMPORTS = "import os, platform, sys\nfrom torch.utils.data import DataLoader\n"
UNGUARDED = IMPORTS + "list(DataLoader([], num_workers=2))\n"


@pytest.fixture
def check(tmp_path):
    def write_and_check(source):
        path = tmp_path / "train.py"
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        return check_main_guard(path)

    return write_and_check


def test_a_finding_names_the_place_the_cause_and_the_fix(check, tmp_path):
    source = IMPORTS + "def main():\n    list(DataLoader([], num_workers=2))\nñ = main()\n"
    (finding,) = check(source)
    assert (finding.line, finding.column, finding.kind) == (5, 5, "missing_guard")
    assert str(finding) == (
        f"{tmp_path / 'train.py'}:5:5: starts loader workers (num_workers=2) during import, through line 4. "
        'That fails on Windows and macOS: put it under `if __name__ == "__main__":`'
    )


def test_the_script_is_never_run(check, tmp_path):
    witness = tmp_path / "witness"
    (tmp_path / "helper.py").write_text(f"open({str(witness)!r}, 'w')\n")
    assert len(check(f"import helper\nopen({str(witness)!r}, 'w')\n{UNGUARDED}")) == 1
    assert not witness.exists()


def test_a_count_that_is_not_known_is_reported_as_such(check):
    (finding,) = check(IMPORTS + "list(DataLoader([], num_workers=load_config().workers))")
    assert "unless num_workers is 0" in finding.message


@pytest.mark.parametrize(
    ("arguments", "where"),
    [
        ('num_workers=0 if os.name == "nt" else 4', "macOS and Linux from Python 3.14"),
        ('num_workers=4 if sys.platform.startswith("win") else 0', "Windows"),
        ('num_workers=0 if platform.system() in ("Windows", "Darwin") else 4', "Linux from Python 3.14"),
        ('num_workers=4, multiprocessing_context=None if sys.platform == "win32" else "fork"', "Windows"),
    ],
)
def test_a_platform_test_narrows_where_it_fails(check, arguments, where):
    (finding,) = check(f"{IMPORTS}list(DataLoader([], {arguments}))")
    assert f"fails on {where}:" in finding.message


CASES = {
    "no workers on Windows and fork elsewhere": """
        options = {} if os.name == "nt" else {"num_workers": 4, "multiprocessing_context": "fork"}
        list(DataLoader([], **options))
    """,
    "memsafe": """
        import memsafe
        from memsafe import SafeDataLoader
        list(memsafe.DataLoader([], num_workers="auto"))  # <-
        list(SafeDataLoader([]))
        wrapped = memsafe.wrap(DataLoader([], num_workers=2))
        iter(wrapped)  # <-
    """,
    "graph and medical loaders": """
        import monai
        from torch_geometric.loader import NeighborLoader
        iter(NeighborLoader(graph, [10], num_workers=2))  # <-
        list(NeighborLoader(graph, [10]))
        list(monai.data.DataLoader([], 2))  # <-
        list(monai.data.ThreadDataLoader([], num_workers=2, use_thread_workers=True))
    """,
    "webdataset": """
        import webdataset
        loader = webdataset.WebLoader(shards, num_workers=2).unbatched().shuffle(1000).batched(64)
        for batch in loader:  # <-
            pass
    """,
    "fabric": """
        from lightning import Fabric
        plain, parallel = Fabric().setup_dataloaders(DataLoader([]), DataLoader([], num_workers=2))
        list(plain)
        list(parallel)  # <-
    """,
    "a module's own loaders": """
        import lightning
        class Model(lightning.LightningModule):
            def setup(self, stage):
                self.workers = 2 if stage == "fit" else 0
            def train_dataloader(self):
                return DataLoader([], num_workers=self.workers)
            test_dataloader = train_dataloader
        trainer = lightning.Trainer()
        trainer.test(Model())
        trainer.fit(Model())  # <-
    """,
    "an installed factory": """
        from somewhere import get_loaders, train_one_epoch, Prefetcher
        train, test = get_loaders("data", num_workers=2)
        by_name = get_loaders("data", num_workers=2)
        ahead = Prefetcher(train)
        list(ahead)  # <-
        list(by_name["test"])  # <-
        train_one_epoch(model, test)  # <-
    """,
    "command-line libraries": """
        import fire, hydra
        @hydra.main()
        def main(config=None):
            list(DataLoader([], num_workers=2))
        main()  # <-
        fire.Fire(main)  # <-
    """,
    "click": """
        import click
        @click.command()
        @click.option("--num-workers", "-j", default=0)
        def serial(num_workers):
            list(DataLoader([], num_workers=num_workers))
        serial()
        @click.group()
        def tool():
            pass
        @tool.command()
        @click.option("--jobs", "workers", default=2)
        def train(workers):
            list(DataLoader([], num_workers=workers))
        tool()  # <-
    """,
    "typer": """
        import typer
        app = typer.Typer()
        @app.command()
        def peek(workers: int = typer.Option(0)):
            list(DataLoader([], num_workers=workers))
        app()
        @app.command("fit")
        def train(workers: int = 2):
            list(DataLoader([], num_workers=workers))
        app()  # <-
    """,
    "absl and tyro": """
        import tyro
        from absl import flags
        flags.DEFINE_integer("workers", None, "")
        JOBS = flags.DEFINE_integer("jobs", 0, "")
        list(DataLoader([], num_workers=flags.FLAGS.workers or JOBS.value))
        class Settings:
            workers: int = 0
        list(DataLoader([], num_workers=tyro.cli(Settings).workers))
        tyro.cli(lambda workers=2: list(DataLoader([], num_workers=workers)))  # <-
    """,
    "inputs that the script has to be given": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("jobs", type=int)
        parser.add_argument("--workers", type=int)
        parser.add_argument("--mode")
        args = parser.parse_args()
        list(DataLoader([], num_workers=args.jobs or 0))  # <-
        list(DataLoader([], num_workers=args.workers))  # <-
        list(DataLoader([], num_workers=int(sys.argv[1])))  # <-
        list(DataLoader([], num_workers=int(os.environ["CPUS"])))  # <-
        if args.mode == "train":
            list(DataLoader([], num_workers=2))  # <-
        if len(sys.argv) > 1 and sys.argv[1] == "train":
            list(DataLoader([], num_workers=2))  # <-
    """,
    "a section of a configuration": """
        from easydict import EasyDict
        config = EasyDict({"train": {"workers": 2}, "test": {"workers": 0}})
        list(DataLoader([], num_workers=config.train.workers))  # <-
        list(DataLoader([], num_workers=config.test.workers))
    """,
    "skorch": """
        from skorch import NeuralNet
        NeuralNet(model, iterator_train__num_workers=2).fit(rows)  # <-
        NeuralNet(model, iterator_train__num_workers=2).predict(rows)
        NeuralNet(model, iterator_valid__num_workers=2).predict(rows)  # <-
        NeuralNet(model, iterator_valid__num_workers=2, train_split=None).fit(rows)
        NeuralNet(model, iterator_train__num_workers=2, iterator_train__multiprocessing_context="fork").fit(rows)
    """,
    "functions that are handed over": """
        import wandb
        from concurrent.futures import ThreadPoolExecutor
        def score(workers=2):
            return sum(DataLoader([], num_workers=workers))
        wandb.agent("sweep", function=score)  # <-
        ThreadPoolExecutor().submit(score, 0)
        ThreadPoolExecutor().submit(score, 1)  # <-
        max([1, 2], key=score)  # <-
        sorted([1, 2], key=score)  # <-
        max([DataLoader([], num_workers=2)], key=len)
    """,
    "a model that came with its loader": """
        import opacus, somewhere
        model, optimizer, loader = opacus.PrivacyEngine().make_private(data_loader=DataLoader([], num_workers=2))
        model.train()
        model.eval()
        somewhere.build_model(loader).train(True)
        somewhere.build_trainer(loader).train()  # <-
    """,
    "libraries that start workers of their own": """
        import lightning, ultralytics
        from tqdm.contrib.concurrent import process_map
        ultralytics.YOLO("small.pt").train(data="rows.yaml")  # <-
        ultralytics.YOLO("small.pt").train(data="rows.yaml", workers=0)
        ultralytics.nn.tasks.DetectionModel().train()
        lightning.Trainer(strategy="ddp_spawn").fit(model)  # <-
        lightning.Trainer(strategy="ddp").fit(model)
        process_map(abs, [1])  # <-
    """,
    "hyperparameters from a namespace or from keywords": """
        import argparse, lightning
        class Model(lightning.LightningModule):
            def __init__(self, options=None, **more):
                self.save_hyperparameters(options)
            def train_dataloader(self):
                return DataLoader([], num_workers=self.hparams.workers)
        lightning.Trainer().fit(Model(argparse.Namespace(workers=0)))
        lightning.Trainer().fit(Model(workers=0))
        lightning.Trainer().fit(Model({"workers": 2}))  # <-
    """,
    "a script that refuses its default domain": """
        if not os.environ.get("DOMAIN"):
            sys.exit("set DOMAIN")
        assert os.environ.get("DATA")
        list(DataLoader([], num_workers=2))  # <-
    """,
    "an assertion that stops workers": """
        assert __name__ == "__main__"
        list(DataLoader([], num_workers=2))
    """,
    "spawn": """
        import torch.multiprocessing as mp
        mp.spawn(print, nprocs=2)  # <-
        mp.start_processes(print, start_method="fork")
    """,
    "a script that refuses its defaults": """
        if not os.environ.get("DATA"):
            sys.exit("set DATA")
        list(DataLoader([], num_workers=2))  # <-
    """,
    "an exit in workers": """
        if __name__ != "__main__":
            sys.exit()
        list(DataLoader([], num_workers=2))
    """,
    "collections": """
        from collections import namedtuple
        pair = namedtuple("Pair", "plain, parallel")(DataLoader([]), DataLoader([], num_workers=2))
        sizes = [len(loader) for loader in pair]
        batches = []
        batches += pair.plain
        batches += pair.parallel  # <-
        batches.extend(pair.parallel)  # <-
        if isinstance(pair.parallel, (list, dict)) or all([__name__ == "__main__", sizes]):
            list(pair.parallel)
        options = {"num_workers": 2}
        del options["num_workers"]
        list(DataLoader([], **options))
    """,
    "a comment that silences it": """
        list(DataLoader([], num_workers=2))  # memsafe: ignore
        list(DataLoader([], num_workers=2))  # <-
    """,
}


@pytest.mark.parametrize("name", CASES)
def test_findings_are_on_the_marked_lines(check, name):
    source = IMPORTS + textwrap.dedent(CASES[name])
    assert [finding.line for finding in check(source)] == marked_lines(source)


def test_modules_beside_the_script_are_followed(check, tmp_path):
    (tmp_path / "pipeline").mkdir()
    (tmp_path / "pipeline" / "__init__.py").write_text("from .loading import *\n")
    (tmp_path / "pipeline" / "settings.py").write_text("import pipeline\nWORKERS = 0\n")
    (tmp_path / "pipeline" / "loading.py").write_text(
        IMPORTS + "from . import settings\ndef peek(n=settings.WORKERS):\n    iter(DataLoader([], num_workers=n))\n"
    )
    (finding,) = check("import pipeline\npipeline.peek()\npipeline.peek(2)\n")
    assert finding.line == 3
    assert "through loading.py:5" in finding.message


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + ("# é\n" + UNGUARDED).encode(),
        ("#\n" + UNGUARDED).replace("\n", "\r\n").encode(),
        ("#\n" + UNGUARDED).replace("\n", "\r").encode(),
        ("# coding: latin-1\n" + UNGUARDED + "é = 1").encode("latin-1"),
        ("# coding: shift_jis\n" + UNGUARDED + "x = '表'").encode("shift_jis"),
        ("x = '\\d \x0c \u2028'\n" + UNGUARDED).encode(),
    ],
)
@pytest.mark.filterwarnings("error")
def test_every_form_that_python_accepts_is_read(check, content):
    assert [(finding.line, finding.kind) for finding in check(content)] == [(4, "missing_guard")]


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        (b"x = 1\nprint 'old'\n", 2, "print"),
        (b"x = 1\ny = 2\nz = '\xe9'\n", 3, "UTF-8"),
        (b"# coding: nonsense\n", 1, "nonsense"),
        (b"x = 1\0", 1, "null"),
        ("x = 1".encode("utf-16"), 1, "UTF-16"),
    ],
)
def test_a_file_that_does_not_parse_is_a_finding(check, content, line, words):
    (finding,) = check(content)
    assert (finding.kind, finding.line) == ("unreadable", line)
    assert words in finding.message


def test_a_folder_is_searched_without_its_environments(tmp_path):
    checked = ["a.py", "env/b.pyw", "src/deep/c.py"]
    skipped = ["any/lib/d.py", "conda/e.py", ".tox/f.py", "lib/site-packages/g.py", "notes.txt", "src/__main__.py"]
    for name in [*checked, *skipped, "any/pyvenv.cfg", "conda/conda-meta/history"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(UNGUARDED)
    assert [finding.path for finding in check_main_guard(tmp_path)] == [str(tmp_path / name) for name in checked]


def test_a_missing_path_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        check_main_guard(tmp_path / "absent.py")


HOSTILE = {
    "a long sum": "x = " + "1 + " * 900 + "1",
    "a long chain of branches": "if a: pass\n" + "elif a: pass\n" * 400,
    "calls that double": "def f0(): pass\n" + "".join(f"def f{n + 1}(): f{n}(); f{n}()\n" for n in range(60)) + "f20()",
    "endless recursion": "def f(): f(); f(); f()\nf()",
    "nested loops": "".join(f"{' ' * n}for x{n} in [1, 2, 3, 4, 5]:\n" for n in range(18)) + " " * 18 + "pass",
    "huge values": "x = 9; s = 'ab'; l = [1]\n" + "x = x * x; s = s + s; l = l + l\n" * 80 + "y = 9 ** 9 ** 9 ** 9",
    "a huge format": "s = '%999999999999d' % 1; t = f'{1:999999999999}'; u = 'a' * 999999999999",
    "a list in itself": "l = []\nl.append(l)\nfit(l)\nl == l",
    "iterators that double": "z = iter([])\n" + "z = zip(z, z)\n" * 60 + "list(z)",
    "a dataset that loads itself": "from torch.utils.data import DataLoader\n"
    "class A:\n    def __getitem__(self, i): list(l); list(l)\nl = DataLoader(A())\nlist(l)",
    "objects that call themselves": "class A:\n    pass\na = A()\nA.__call__ = A.__iter__ = a\nlist(a)",
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_code_neither_hangs_nor_hides_what_follows(check, name):
    source = f"{HOSTILE[name]}\n{IMPORTS}def main():\n    list(DataLoader([], num_workers=2))\nmain()  # <-\n"
    assert [finding.line for finding in check(source)] == marked_lines(source)

import json
import shutil
from pathlib import Path

import pytest
import torch

import cltrain
from cltrain.cli import main
from cltrain.strategy.resolving import resolve_for_data
from tests.cltrain.experiments import METHODS, suited
from tests.cltrain.tiny_texts import TOPICS, labelled, save_table

SMALL = {"method.width": 200}
NEW = labelled(2, seed=1)
TEXTS, LABELS = map(list, zip(*NEW, strict=True))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return save_table(tmp_path_factory.mktemp("texts") / "intents.csv", labelled())


@pytest.fixture(scope="module")
def finished(encoder, table, tmp_path_factory):
    """A run with the default method, whose model's folder is gone."""
    root = tmp_path_factory.mktemp("run")
    model = shutil.copytree(encoder, root / "model")
    results = cltrain.run(dataset=table, model=str(model), out=root / "run")
    shutil.rmtree(model)
    assert results["config"]["method"] == "ranpac"
    return str(root / "run")


def test_texts_have_a_model_a_method_and_an_optimizer_of_their_own(table):
    def chosen(**options):
        config = resolve_for_data({"dataset": table} | options).config
        return config.method, config.optimizer, config.backbone_lr

    assert "MiniLM" in resolve_for_data({"dataset": table}).config.model
    assert chosen()[0] == chosen(model="intfloat/e5-small-v2")[0] == "ranpac"
    assert chosen(epochs=2) == ("derpp", "adam", 1e-5)
    assert chosen(method="er", momentum=0.9) == ("er", "sgd", 1e-5)
    assert not resolve_for_data({"dataset": table, "method": "ncm"}).method.train_first


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_from_texts_or_is_refused_by_name(method, encoder, table):
    options = suited({"method": method}) | {"model": encoder, "dataset": table, "tasks": 2}
    if not METHODS[method].takes_texts:
        with pytest.raises(cltrain.InputError, match=f"{method} needs images.* klda"):
            cltrain.run(**options)
        return
    steps = {} if hasattr(METHODS[method].Options, "train_first") else {"steps": 10}
    results = cltrain.run(**options, **steps)
    assert results["accuracy"]["class_il"][0][0] > 60


@pytest.mark.parametrize(
    "options",
    [{"refresh": "diagonal"}, {"refresh": "kfac"}, {"lora": 2}, {"freeze": True}, {"add": "pronc"}],
    ids=str,
)
def test_what_can_be_added_to_replay_also_learns_from_texts(options, encoder, table):
    if "lora" in options:
        pytest.importorskip("peft")
    results = cltrain.run(dataset=table, model=encoder, method="er", tasks=2, steps=25, **options)
    assert results["summary"]["class_il"] > 70


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "mlp"}, "holds texts, but the model reads none"),
        ({"dataset": "fashion-sample"}, "reads texts, but fashion-sample holds images"),
        ({"scenario": "permuted"}, "changes images, and not texts"),
        ({"augment": True}, "--augment needs images"),
        ({"standardize": True}, "do not go with texts"),
    ],
)
def test_what_does_not_go_with_texts_is_refused(options, message, encoder, table):
    with pytest.raises(cltrain.InputError, match=message):
        cltrain.run(**{"dataset": table, "model": encoder} | options)


def test_a_resumed_run_equals_an_unbroken_one(encoder, table, tmp_path):
    options = {"method": "er", "tasks": 2, "epochs": 2, "checkpoint_every": 1}
    whole = cltrain.run(dataset=table, model=encoder, out=tmp_path, **options)
    weights = cltrain.load(tmp_path).model.state_dict()
    (tmp_path / "checkpoint.pt").unlink()
    assert cltrain.load(tmp_path).results["status"] == "unfinished"
    assert cltrain.run(out=tmp_path, resume=True)["accuracy"] == whole["accuracy"]
    torch.testing.assert_close(cltrain.load(tmp_path).model.state_dict(), weights, rtol=0, atol=0)


def test_a_run_predicts_without_its_model_or_its_data(finished):
    trained = cltrain.load(finished)
    assert trained.predict(TEXTS) == LABELS
    assert trained.predict(TEXTS[0]) == LABELS[:1]
    assert trained.predict([]) == []
    probabilities, confidence = trained.predict_with_confidence([TEXTS[0], "why ? why ?", ""])
    torch.testing.assert_close(probabilities.sum(1), torch.ones(3))
    assert confidence[0] > 0.5 > confidence[1]
    with pytest.raises(cltrain.InputError, match="input 1 is of the type NoneType"):
        trained.predict(["card", None])


def test_the_command_predicts_texts_lines_rows_and_files(finished, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("new.txt").write_text(f"{TEXTS[0]}\n\n{TEXTS[2]}\n")
    Path("new.csv").write_text(f"Message\n{TEXTS[4]}, please\n")
    save_table(Path("new.jsonl"), [[7, TEXTS[6]]], header=["id", "text"])
    Path("inbox").mkdir()
    Path("inbox/a.txt").write_text(TEXTS[10].replace(" ", "\n"))
    files = ["new.txt", "new.csv", "new.jsonl", "inbox"]
    assert main(["predict", finished, *files, "--text", "pin\tchip card pin", "fee bill fee"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        *("pin chip card pin\tcard", "fee bill fee\tbill", "new.txt:1\tbill", "new.txt:3\tcard"),
        *("new.csv:2\tloan", "new.jsonl:1\tmove", "inbox/a.txt\tshop"),
    ]
    assert main(["predict", finished, "--min-confidence", "0.5", "--text", "why ? why ?"]) == 0
    assert capsys.readouterr().out == "why ? why ?\tunknown\n"
    assert main(["predict", finished, "my card"]) == main(["predict", finished]) == 2
    assert "goes after --text" in capsys.readouterr().err


def test_a_run_goes_on_with_new_classes_and_with_corrections(encoder, tmp_path):
    *first, last = TOPICS
    rows = labelled(topics=first)
    file = save_table(tmp_path / "a.csv", rows, header=("Said", "Meant"))
    columns = {"text_column": "said", "label_column": "meant"}
    cltrain.run(dataset=file, model=encoder, method="klda", out=tmp_path / "1", **columns, **SMALL)
    trained = cltrain.load(tmp_path / "1")
    later = save_table(tmp_path / "b.jsonl", labelled(topics=[last]), header=("said", "meant"))
    results = trained.learn(later, out=tmp_path / "2")
    assert trained.predict(TEXTS) == LABELS
    assert len(results["accuracy"]["class_il"][-1]) == 3
    swapped = [(text, "card" if "invoice" in text else label) for text, label in rows]
    save_table(tmp_path / "a.csv", swapped, header=("Said", "Meant"))
    with pytest.warns(cltrain.Notice, match=r"another label now \(\S*a.csv:\d+ "):
        cltrain.run(continue_from=tmp_path / "1", out=tmp_path / "3")
    assert cltrain.load(tmp_path / "3").predict([rows[0][0]]) == [swapped[0][1]]


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_export_predicts_with_the_tokenizer_beside_it(finished, tmp_path, suffix):
    from tokenizers import Tokenizer

    file, beside = tmp_path / f"intents{suffix}", tmp_path / "intents.tokenizer.json"
    if suffix == ".onnx":
        runtime = pytest.importorskip("onnxruntime")
    beside.write_text("another's")
    assert main(["export", finished, str(file)]) == 2
    assert main(["export", finished, str(file), "--overwrite"]) == 0
    assert file.stat().st_size < 2e6  # It holds none of the statistics.
    for texts in ([*TEXTS, "card " * 20], ["fee"]):
        ids = torch.tensor(
            [one.ids for one in Tokenizer.from_file(str(beside)).encode_batch(texts)]
        )
        if suffix == ".pt2":
            found = torch.export.load(file).module()(ids)
        else:
            found = torch.tensor(
                runtime.InferenceSession(file).run(None, {"samples": ids.numpy()})[0]
            )
        torch.testing.assert_close(
            found, cltrain.load(finished).predict_proba(texts), atol=1e-3, rtol=0
        )


def test_a_sweep_on_texts_is_reused(encoder, table, tmp_path):
    sweep = {"dataset": table, "model": encoder, "sweep": {"method": ["ncm", "slda"]}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    command = ["run", "--config", str(tmp_path / "sweep.yaml"), "--out", str(tmp_path / "runs")]
    assert main(command) == 0
    written = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("checkpoint.pt")}
    assert main(command) == 0
    assert [file.stat().st_mtime_ns for file in written] == list(written.values()) != []

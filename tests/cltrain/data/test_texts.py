import csv
from pathlib import Path

import numpy as np
import pytest
import torch

import cltrain
from cltrain import models
from cltrain.data.convert import tokens
from cltrain.data.read import sources
from cltrain.data.split.history import Ledger
from cltrain.options.run import Config
from tests.cltrain.experiments import as_folders
from tests.cltrain.tiny_texts import labelled, save_table

ROWS = [*labelled(3), ('fee, "bill"\nand; the\tcharge', "bill"), ('"pin" ' * 30_000 + "?", "card")]
TRAIN, TEST = labelled(3), labelled(1, seed=1)
TEXTS, LABELS = map(list, zip(*TRAIN, strict=True))


@pytest.fixture(scope="module")
def needs(encoder):
    return models.needs(Config(model=encoder), None)


@pytest.fixture
def load(needs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def loaded(given, **options):
        is_path = isinstance(given, str)
        config, data = (
            Config(**options, dataset=given if is_path else ""),
            None if is_path else given,
        )
        assert sources.kind_of(config, data) == "texts"
        return sources.load(config, data, needs=needs)

    return loaded


def contents(dataset):
    return dataset.class_names, dataset.checksums(), dataset.train.inputs.tolist(), dataset.tasks


def as_documents(root, rows, encoding="utf-8"):
    for number, (text, label) in enumerate(rows):
        Path(root, label).mkdir(parents=True, exist_ok=True)
        Path(root, label, f"{number:03}.txt").write_text(text + "\n", encoding)


@pytest.mark.filterwarnings("ignore::cltrain.Notice")
@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("a.csv", {"delimiter": ";", "encoding": "utf-8-sig", "header": ("Sentence ", "Intent")}),
        ("a.csv", {"quoting": csv.QUOTE_ALL, "encoding": "cp1252", "lineterminator": "\r"}),
        ("a.txt", {"delimiter": "\t", "encoding": "utf-16"}),
        ("a.jsonl", {"header": ("utterance", "category")}),
    ],
)
def test_a_table_reads_alike_however_it_is_saved(load, name, how):
    clean = load(save_table(Path("clean.csv"), ROWS))
    assert len(clean.train) + len(clean.test) == len(ROWS)
    assert contents(load(save_table(Path(name), ROWS, **how))) == contents(clean)
    assert csv.field_size_limit() == 131072


def test_a_title_empty_rows_and_other_columns_change_nothing(load):
    rows = [f"{n},{label},{text},\n,,,\n" for n, (text, label) in enumerate(TRAIN)]
    Path("a.csv").write_text(
        "Text\nExported,today\n\nid,label,text,\n" + "".join(rows) + ",18,Total"
    )
    assert contents(load("a.csv")) == contents(load((TEXTS, LABELS)))


def test_spaces_and_marks_that_cannot_be_seen_change_nothing(load):
    as_documents("clean", [(f"{text}\nplease", label) for text, label in TRAIN])
    marked = [(f"\x1b[1m{text} \rplease\0".replace(" ", "\xa0"), label) for text, label in TRAIN]
    as_documents("marked", marked, "utf-16")
    assert contents(load("marked")) == contents(load("clean"))


def test_quotes_in_a_file_of_tabs_may_be_a_part_of_its_texts(load):
    rows = [('"my card', "card"), *TRAIN, ('"pin" is a pin"', "card")]
    Path("a.tsv").write_text("text\tlabel\n" + "".join(f"{t}\t{c}\n" for t, c in rows))
    assert contents(load("a.tsv")) == contents(load(rows))


def test_all_forms_of_a_split_give_one_data_set(load):
    pairs = [tuple(map(list, zip(*rows, strict=True))) for rows in (TRAIN, TEST)]
    wanted = contents(load((*pairs[0], *pairs[1])))
    for part, rows in {"train": TRAIN, "test": TEST}.items():
        save_table(Path("unpacked", "tables", f"{part}.csv"), rows)
        as_documents(Path("documents", part), rows)
    marked = [(*row, "train") for row in TRAIN] + [(*row, "test") for row in TEST]
    one = save_table(Path("one.jsonl"), marked, header=("text", "label", "split"))
    objects = [[{"text": text, "label": label} for text, label in rows] for rows in (TRAIN, TEST)]
    arrays = dict(
        zip(["x_train", "y_train", "x_val", "y_val"], map(np.array, sum(pairs, ())), strict=True)
    )
    forms = ["unpacked", "unpacked/tables/train.csv", "documents", one, pairs, objects, arrays]
    for form in [*forms, {"train": TRAIN, "test": TEST}]:
        assert contents(load(form)) == wanted, form
    assert load("documents").format.whole_files


def test_a_torch_dataset_and_a_data_frame_are_read(load):
    wanted = contents(load((TEXTS, LABELS)))
    assert contents(load(torch.utils.data.StackDataset(TEXTS, LABELS))) == wanted
    frame = pytest.importorskip("pandas").DataFrame(
        {"said": [*TEXTS, None], "y": [*LABELS, "bill"]}
    )
    with pytest.warns(cltrain.Notice, match="1 texts are empty"):
        assert contents(load(frame, text_column="said")) == wanted
    assert contents(load((frame["said"][:-1], frame["y"][:-1]))) == wanted


def test_a_hugging_face_dataset_gives_its_class_names(load):
    datasets = pytest.importorskip("datasets")
    train = datasets.Dataset.from_dict({"text": TEXTS, "label": LABELS}).class_encode_column(
        "label"
    )
    wanted = load((TEXTS, LABELS))
    hidden = datasets.Dataset.from_dict({"text": TEXTS[:2], "label": [-1, -1]}, train.features)
    with pytest.warns(cltrain.Notice, match="the test data .* has no labels"):
        found = load(datasets.DatasetDict(train=train, test=hidden))
    for dataset in (found, load(train)):
        assert dataset.class_names == wanted.class_names
        assert torch.equal(dataset.train.inputs, wanted.train.inputs)
        assert torch.equal(dataset.train.labels, wanted.train.labels)


def test_a_column_sets_the_tasks(load):
    rows = [(text, label, 2 if label < "m" else 1) for text, label in TRAIN]
    dataset = load(save_table(Path("a.csv"), rows, header=("text", "label", "task")))
    assert dataset.tasks == [[3, 4, 5], [0, 1, 2]]


def test_rows_without_a_text_or_a_label_are_left_out(load):
    file = save_table(Path("a.csv"), [*TRAIN, (" ", "other"), ("my card", "")])
    with pytest.warns(cltrain.Notice) as notices:
        assert contents(load(file)) == contents(load(TRAIN))
    assert [str(notice.message) for notice in notices] == [
        "1 rows of a.csv have no label and are not used, from line 21",
        "1 texts are empty and are not used. The first is a.csv:20",
    ]


def test_the_copies_of_a_text_stay_on_one_side(load, needs):
    rows = [
        (f"{start} {text}{end}", label)
        for text, label in labelled(5)
        for start, end in [("my", ""), ("My", "?"), ("my ", " .")]
    ]
    dataset = Ledger(records=True).begin(load(rows), None)
    train, test = (
        set(tokens.wordings(p.inputs, needs.tokenizer)) for p in (dataset.train, dataset.test)
    )
    assert (len(train), len(test), len(dataset.test)) == (24, 6, 18)
    assert not train & test


def test_copies_in_a_split_of_the_users_are_named(encoder, tmp_path):
    save_table(tmp_path / "train.csv", TRAIN)
    save_table(tmp_path / "test.csv", [*TEST, (TEXTS[0] + "?", LABELS[0])])
    with pytest.warns(cltrain.Notice, match=r"1 test texts are .*test.csv:8 is like .*train.csv:2"):
        cltrain.run(dataset=tmp_path, model=encoder, method="ncm")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", 'text,label\n"fee,a\npin,b\nwire,a\n', "line 2 opens a quote"),
        ("a.csv", 'text,label\nfee,a\n"pin,b\nwire",a\nchip,b\n', "line 3 opens a quote"),
        ("a.csv", "text,label\nfee,a\nmy pin, please,b\n", "line 3 has more cells"),
        ("a.csv", "fee,a\ntext,label\nwire,a\n", "line 1 has a text, but lies above the header"),
        ("a.csv", "question,body,label\nfee,pin,a\n", "question, body could .* --text-column"),
        ("a.csv", "text,category,intent\nfee,a,b\n", "category, intent could .* --label-column"),
        ("a.csv", "text,kind\nfee,a\n", "is called label"),
        ("a.csv", "text,label\nfee,Card\npin,card\n", "spell them alike"),
        ("a.jsonl", '{"text": "fee", "label": 1}\n{"text": "pin"', "line 2 is no JSON object"),
        ("a.json", '[{"text": "fee", "label": 1}]', "each line must be one"),
        ("a.jsonl", '{"text": "fee", "labels": [1, 2]}', "needs exactly one"),
        ("a.jsonl", '{"text": ["a", "b"], "label": 1}', "in place of a text"),
        ("a.jsonl", "[" * 100_000, "line 1 is no JSON object"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_table_is_refused_with_its_cause(load, name, text, message):
    Path(name).write_text(text)
    with pytest.raises(cltrain.InputError, match=f"{name}: .*{message}"):
        load(name)


def test_lists_of_two_lengths_are_refused(needs):
    with pytest.raises(cltrain.InputError, match="one label for each"):
        sources.load(Config(), (TEXTS, LABELS[1:]), needs=needs)


def test_images_with_captions_remain_images(arrays, tmp_path):
    rows = as_folders(tmp_path, {key: own[:6] for key, own in arrays.items()})
    for path, *_ in rows:
        (tmp_path / path).with_suffix(".txt").write_text("a caption")
    file = save_table(tmp_path / "list.csv", rows, header=("path", "label", "text"))
    assert not any(sources.holds_texts(Config(dataset=str(path))) for path in (tmp_path, file))

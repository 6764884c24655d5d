"""SmolLM2 learns to name three groups of intents in turn, with LoRA under `Trainer`.

It compares fine-tuning, EWC, replay and O-LoRA, and downloads the model. The data is a folder with
Banking77's train.csv and test.csv (Casanueva et al., 2020), with the columns text and category.
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from clkernels.integrations.transformers import Continual, ContinualTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = (
    ("card_arrival", "change_pin", "exchange_rate"),
    ("age_limit", "request_refund", "terminate_account"),
    ("atm_support", "country_support", "passcode_forgotten"),
)
METHODS: dict[str, dict[str, Any]] = {
    "finetune": {},
    "ewc": {"ewc": 1000.0, "max_batches": 4},
    "replay": {"replay": 18},
    "olora": {"olora": 0.5},
}
TRAIN, TEST, MOST_WORDS = 32, 10, 12
"""The texts of each intent that are trained on and scored, and the longest."""

Samples = list[dict[str, list[int]]]


def texts_by_intent(file: Path) -> dict[str, list[str]]:
    with file.open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    if not rows or not all(row.get("text") and row.get("category") for row in rows):
        raise SystemExit(f"{file} needs the columns text and category, with commas between them")
    random.Random(0).shuffle(rows)
    texts: dict[str, list[str]] = {}
    for row in rows:
        if len(row["text"].split()) <= MOST_WORDS:
            texts.setdefault(row["category"], []).append(row["text"].strip())
    return texts


def samples_of(tokenizer: Any, texts: dict[str, list[str]], intents: Any, part: slice) -> Samples:
    """The prompt names no task, and only the answer counts in the loss."""
    samples = []
    for intent in intents:
        answer = tokenizer(f" {intent.replace('_', ' ')}\n")["input_ids"]
        if not texts.get(intent, [])[part]:
            raise SystemExit(f"the data has too few short texts of {intent}")
        for text in texts[intent][part]:
            prompt = tokenizer(f"{text}\nIntent:")["input_ids"]
            labels = [-100] * len(prompt) + answer
            mask = [1] * len(labels)
            samples.append({"input_ids": prompt + answer, "attention_mask": mask, "labels": labels})
    return samples


def exact_answers(prediction: Any) -> dict[str, float]:
    """The share of samples whose whole answer greedy decoding would give."""
    guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": 100 * ((guesses == labels) | (labels == -100)).all(1).mean()}


def learn_in_turn(
    base: Any, tasks: list[tuple[Samples, Samples]], collator: Any, seed: int, **method: Any
) -> Continual:
    transformers.set_seed(seed)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"]
    )
    model = peft.get_peft_model(base, config)
    continual = Continual(model, likelihood="next-token", seed=seed, **method)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=4,
            learning_rate=2e-3,
            save_strategy="no",
            disable_tqdm=True,
            seed=seed,
        )
        for train, test in tasks:
            trainer = ContinualTrainer(
                model,
                arguments,
                data_collator=collator,
                train_dataset=train,
                eval_dataset=test,
                compute_metrics=exact_answers,
                preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
                continual=continual,
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
    return continual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of train.csv and test.csv")
    parser.add_argument("--out", type=Path, default=Path("runs/intents"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ewc", type=float, default=METHODS["ewc"]["ewc"], help="its weight")
    parser.add_argument("--validation", action="store_true", help="score unused training texts")
    options = parser.parse_args()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = texts_by_intent(options.data / "train.csv")
    scored, part = texts, slice(TRAIN, TRAIN + TEST)
    if not options.validation:
        scored, part = texts_by_intent(options.data / "test.csv"), slice(TEST)
    tasks = [
        (samples_of(tokenizer, texts, own, slice(TRAIN)), samples_of(tokenizer, scored, own, part))
        for own in TASKS
    ]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    for seed in options.seeds:
        for name in options.methods:
            base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
            method = METHODS[name] | {"out": options.out / name / f"seed-{seed}"}
            if name == "ewc":
                method["ewc"] = options.ewc
            accuracy = learn_in_turn(base, tasks, collator, seed, **method).report()["accuracy"]
            print(f"{name}, seed {seed}: {accuracy['final']:.1f}% at the end", flush=True)
    print(f"Compare them with: clkernels report {options.out}")


if __name__ == "__main__":
    main()

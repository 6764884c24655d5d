"""What EWC and replay add to a step of SmolLM2 under `Trainer`, beyond the replayed pass.

Run it as a module. It downloads the model, and counts the process's CPU time.
"""

import tempfile
import time

import peft
import torch
import transformers

from clkernels.integrations.transformers import Continual, ContinualTrainer

BATCH, TOKENS, STEPS = 4, 64, 4


class Timed(Continual, transformers.TrainerCallback):
    """Keeps for each step the time of the plain step, and that which is added to it."""

    def on_step_begin(self, *_, **__):
        self.began = time.process_time()

    def complete_gradients(self, optimizer, batches, backward, scaler=None):
        def timed(*arguments):
            start = time.process_time()
            backward(*arguments)
            self.replayed = time.process_time() - start

        self.replayed, start = 0.0, time.process_time()
        super().complete_gradients(optimizer, batches, timed, scaler)
        self.completed = time.process_time() - start

    def on_step_end(self, *_, **__):
        plain = time.process_time() - self.began - self.completed
        self.steps.append((plain, self.completed - self.replayed))


def overhead(model, folder):
    continual = Timed(model, ewc=1.0, replay=64, likelihood="next-token", max_batches=1)
    for steps in (1, STEPS):
        rows, continual.steps = torch.randint(1000, (BATCH * steps, TOKENS)), []
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=BATCH, num_train_epochs=1, save_strategy="no"
        )
        data = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in rows]
        options = {"train_dataset": data, "callbacks": [continual], "continual": continual}
        ContinualTrainer(model, arguments, **options).train()
    return torch.tensor(continual.steps[1:]).median(0).values.tolist()  # The first step checks.


if __name__ == "__main__":
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
    )
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
    for name in ("whole model", "LoRA"):
        with tempfile.TemporaryDirectory() as folder:
            trained = peft.get_peft_model(model, config) if name == "LoRA" else model
            plain, added = overhead(trained, folder)
        print(f"{name}: {1000 * added:.0f} ms on a step of {plain:.2f} s, {added / plain:.1%}")

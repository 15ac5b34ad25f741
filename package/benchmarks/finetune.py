"""Fine-tune distilgpt2 under Hugging Face's Trainer: ``python -m benchmarks.finetune``.

Each run has a process of its own, whose peak memory is reported. It needs ``transformers`` and
``accelerate``, and downloads the model.
"""

import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

RESULTS = Path(__file__).with_suffix(".json")
MODEL = "distilbert/distilgpt2"
STEPS, BATCH, TOKENS, RATE = 30, 2, 64, 5e-5
#: The loss is the mean over so many last steps.
LAST = 10


def run(library, dtype):
    """Return the row of one optimizer and one type of the weights."""
    import torch
    import transformers

    optimizer = torch.optim.AdamW, {"lr": RATE, "fused": True}
    if library == "oarlock.torch":
        import oarlock.torch

        optimizer = oarlock.torch.AdamW, {"lr": RATE}
    seconds = []

    class Clock(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            self.start = time.perf_counter()

        def on_optimizer_step(self, *_, **__):
            seconds.append(time.perf_counter() - self.start)

    text = " ".join(topics["specialnames"].split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"])
    data = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, TOKENS, TOKENS)]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            logging_steps=LAST,
            save_strategy="no",
            use_cpu=True,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=data,
            optimizer_cls_and_kwargs=optimizer,
            callbacks=[Clock()],
        )
        trainer.train()
    return {
        "library": library,
        "dtype": dtype,
        "loss": round(
            [each["loss"] for each in trainer.state.log_history if "loss" in each][-1], 4
        ),
        "seconds": round(statistics.median(seconds), 4),
        "mebibytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def main():
    libraries, dtypes = ("torch.optim", "oarlock.torch"), ("float32", "bfloat16")
    jobs = [(library, dtype) for dtype in dtypes for library in libraries]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.starmap(run, jobs, chunksize=1)
    RESULTS.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()

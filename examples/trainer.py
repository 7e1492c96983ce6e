"""Fine-tune distilgpt2 with Hugging Face's Trainer. Kill it at any time, and run the same command again.

python examples/trainer.py outputs --mirror s3://bucket/run
"""

import argparse
import pydoc_data.topics

import transformers

import ckptkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory")
parser.add_argument("--mirror", help="a second place, from which a new machine resumes")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--every", type=int, default=50)
parser.add_argument("--length", type=int, default=128, help="tokens in each example")
options = parser.parse_args()

name = "distilbert/distilgpt2"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(name)
tokens = tokenizer("\n".join(pydoc_data.topics.topics.values()), return_tensors="pt", verbose=False).input_ids[0]
examples = [{"input_ids": each, "labels": each} for each in tokens.split(options.length)[:-1]]

arguments = transformers.TrainingArguments(
    options.directory,
    max_steps=options.steps,
    save_steps=options.every,
    save_total_limit=2,
    per_device_train_batch_size=2,
    logging_steps=1,
    report_to=[],
)
trainer = transformers.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
ckptkit.attach(trainer, mirror=options.mirror)
trainer.train()
print(f"finished step {trainer.state.global_step}")

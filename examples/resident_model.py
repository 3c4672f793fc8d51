"""A worker that starts without loading any weights. Run as many as you like.

xipc serve MODEL_FOLDER --name chat &
python resident_model.py MODEL_FOLDER chat
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import xipc

if len(sys.argv) != 3:
    sys.exit(__doc__)
folder, name = sys.argv[1:]
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
xipc.open().attach(model, name)

tokenizer = AutoTokenizer.from_pretrained(folder)
prompt = tokenizer("Shared memory is", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))

"""A worker that starts without loading any weights. Run as many as you like.

xipc serve distilbert/distilgpt2 --name chat &
python resident_model.py distilbert/distilgpt2 chat
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from xipc.integrations.transformers import from_pretrained

if len(sys.argv) != 3:
    sys.exit(__doc__)
source, name = sys.argv[1:]
model = from_pretrained(AutoModelForCausalLM, name)

tokenizer = AutoTokenizer.from_pretrained(source)
prompt = tokenizer("Shared memory is", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))

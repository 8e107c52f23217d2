"""An ordinary FastAPI program, which knows nothing of weighthost.

In this folder, with a daemon running:

    pip install fastapi uvicorn transformers
    weightctl run --sleep-after 30 -- uvicorn idle_service:app

POST a list of tokens, such as [464, 3290], to /continue. After 30 seconds without a request,
`weightctl ps` shows the process asleep, and the next request wakes it.
"""

import os

import torch
from fastapi import FastAPI
from transformers import AutoModelForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

app = FastAPI()
model = AutoModelForCausalLM.from_pretrained(os.environ.get("MODEL", "gpt2")).to(DEVICE)


@app.post("/continue")
def continuation(tokens: list[int]) -> list[int]:
    prompt = torch.tensor([tokens], device=DEVICE)
    output = model.generate(prompt, max_new_tokens=8, do_sample=False)
    return [int(token) for token in output[0].tolist()]

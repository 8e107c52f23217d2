"""openai-whisper: a state dict in half precision, a sparse buffer, and hooks for each decoding."""

import dataclasses
import json
import sys

import torch
import whisper

if sys.argv[1] == "make":
    torch.manual_seed(0)
    sizes = whisper.model.ModelDimensions(80, 1500, 128, 2, 2, 51865, 16, 128, 2, 2)
    made = whisper.model.Whisper(sizes)
    for each in made.decoder.positional_embedding, made.decoder.token_embedding.weight:
        torch.nn.init.normal_(each, std=0.1)
    state = made.half().state_dict()
    torch.save({"dims": dataclasses.asdict(sizes), "model_state_dict": state}, "whisper.pt")
    sys.exit()

model = whisper.load_model("whisper.pt", device=sys.argv[1])
for _ in sys.stdin:
    tone = torch.sin(torch.arange(16000) / 10)
    result = model.transcribe(tone, temperature=0, fp16=sys.argv[1] == "cuda")
    answer = [(each["tokens"], each["avg_logprob"]) for each in result["segments"]]
    weights = sum(each.nbytes for each in model.parameters())
    print(json.dumps({"answer": answer, "weights": weights}), flush=True)

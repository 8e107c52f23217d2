"""A FastAPI service whose workers share one copy of the weights.

In this folder, with a daemon running:

    pip install fastapi gunicorn uvicorn-worker
    python compile_model.py model.pt2
    weightctl load model.pt2
    gunicorn service:app --workers 4 --worker-class uvicorn_worker.UvicornWorker --preload

POST {"rows": [...]}, with 4 rows of 64 floats, to /predict. `weightctl show model` then has one
replica with four clients. `--preload` is optional: gunicorn then imports torch once for all.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import torch
from fastapi import FastAPI, Request
from pydantic import BaseModel, Field

import weighthost

# The shape that the model was exported for. A compiled model does not check its inputs, and
# would read past the end of a smaller one, so the service must.
BATCH, FEATURES = 4, 64

Row = Annotated[list[float], Field(min_length=FEATURES, max_length=FEATURES)]


class Batch(BaseModel):
    rows: Annotated[list[Row], Field(min_length=BATCH, max_length=BATCH)]


class Prediction(BaseModel):
    rows: list[list[float]]
    worker: int


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # This runs in each worker, after the fork. With --preload the module's top level runs
    # before it, and CUDA does not survive a fork. Keep the wait below gunicorn's --timeout.
    with weighthost.attach("model", timeout=20) as app.state.model:
        yield


app = FastAPI(lifespan=lifespan)


# Not async: FastAPI runs it in a thread, so that a call does not hold up the event loop.
@app.post("/predict")
def predict(batch: Batch, request: Request) -> Prediction:
    model: weighthost.Model = request.app.state.model
    outputs = model(torch.tensor(batch.rows, device=model.device))
    return Prediction(rows=outputs.tolist(), worker=os.getpid())
